// Finds the operands of a group's anchor, and a second product that can share a product's kernel.
#pragma once

#include <vector>

#include "jit/engines/homes.h"

namespace kiln {

// The anchor just before a product is its twin if the product's results need it, and it multiplies the same
// left operand by an input of the same shape and layout. Returns its node, or -1.
int find_twin(const Problem& problem, Homes& homes, int node, const std::vector<Placement>& results);

// Sets the group's operands and, for a product, its grouping and finishes.
void add_operands(Group& group, Homes& homes);

}  // namespace kiln
