// Estimates how long attention's forward pass takes with given knobs.
#pragma once

#include <vector>

#include "heuristics/attention_shape.h"

namespace kiln {

// Offers the choices, each also with its keys split where that would fill idle SMs, in the order of their
// estimated times. They must be settled.
void offer_fastest_first(Contest& contest, const AttentionShape& shape, const std::vector<Choice>& choices);

}  // namespace kiln
