// Emits a launch of elementwise/reduce.cuh. Engines that leave partial results end with one too.
#pragma once

#include <vector>

#include "jit/codegen/plan_builder.h"

namespace kiln {

// Its struct in tile/reduction.cuh.
std::string_view reduction_type(Reduction kind);

// Reduces `axes` of `source`, which are ascending, into `destination`, which has the other axes. With several
// `parts`, the destination has a further, contiguous axis of that extent.
void add_reduce_step(PlanBuilder& plan, Reduction kind, const Operand& source, const std::vector<int>& axes,
                     const Operand& destination, int parts = 1);

// The same for several pairs in one launch. The sources differ only in their places.
void add_reduce_step(PlanBuilder& plan, Reduction kind, List<Operand> sources, const std::vector<int>& axes,
                     List<Operand> destinations, int parts = 1);

}  // namespace kiln
