// The engine of elementwise/pointwise.cuh, which takes any chain of pointwise ops.
#pragma once

#include "jit/codegen/plan_builder.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/fusion/chain.h"

namespace kiln {

// Returns the copy of one of the group's operands, which is row-major and lies in the workspace.
inline Operand add_conversion_step(PlanBuilder& plan, const FusionGroup& fusion, const Operand& source,
                                   DType dtype) {
  Operand converted = plan.workspace.allocate(dtype, source.shape);
  Choice(PointwiseKnobs{})
      .emit(copy_group(*fusion.problem, fusion.anchor->inputs[0], source, converted), plan);
  return converted;
}

}  // namespace kiln
