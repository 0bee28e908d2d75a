// Which plans give a row the same bits: what batch invariance asks of all the buckets of a problem.
#pragma once

#include "jit/engines/engine.h"

namespace kiln {

// The same choice, with its depth or its keys in one part.
Choice unsplit(Choice choice);

// Sets those knobs of `choice` that decide its rounding to the standard's values. Returns false if no setting
// would make it round as the standard does.
bool round_like(const Choice& standard, const FusionGroup& fusion, Choice& choice);

}  // namespace kiln
