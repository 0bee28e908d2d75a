// The offsets or counts of a grouped product, and the inputs that they leave unused.
#pragma once

#include <random>
#include <vector>

#include "api/harness/trial.h"
#include "jit/reference/instance.h"

namespace kiln::harness {

std::vector<double> make_offsets(const reference::Instance& instance, const Node& product, GroupSizes sizes,
                                 std::mt19937_64& random);

// Puts NaN in the data and the scales that belong to no group, unless another op reads them.
void poison_spare_lines(const reference::Instance& instance, const Node& product);

}  // namespace kiln::harness
