// The engine of elementwise/pointwise.cuh, which takes any chain of pointwise ops.
#pragma once

#include "jit/codegen/plan_builder.h"

namespace kiln {

// Copies a tensor for a group's own use, and may change its dtype.
void add_copy_step(PlanBuilder& plan, const FusionGroup& fusion, const Operand& source,
                   const Operand& destination);

// Returns the copy of one of the group's operands, which is row-major and lies in the workspace.
Operand add_conversion_step(PlanBuilder& plan, const FusionGroup& fusion, const Operand& source, DType dtype);

// Returns a row-major tensor of zeros in the workspace. Its dtype has 32 bits.
Operand add_clear_step(PlanBuilder& plan, DType dtype, const Shape& shape);

}  // namespace kiln
