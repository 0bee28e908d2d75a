// What the partitioner needs to know about operands with scales.
#pragma once

#include <vector>

#include "jit/engines/group.h"

namespace kiln {

// An input's scales may have a size of their own. This asks that the last of them cover the data.
void limit_scales(const Operand& data, std::vector<Limit>& limits);

// Removes the scales that do not change along an axis, and returns them.
std::vector<Scales> take_steady_scales(Operand& data, int axis);

// Whether one kernel can read both alike: they differ in addresses and in strides that are run-time values.
bool are_alike(const Operand& a, const Operand& b);

// Whether a value, times any scales, is the right operand of a product.
bool is_right_factor(const Problem& problem, ValueId value);

// Whether a group reads a tensor as scales, or as the offsets or bias of groups.
bool reads_aside(const Group& group, int tensor);

}  // namespace kiln
