// A launch that another engine puts before its own, to have an operand in a dtype that it can multiply.
#pragma once

#include "jit/engines/chain.h"
#include "jit/engines/plan_builder.h"

namespace kiln {

// Returns the copy of one of the group's operands, which is row-major and lies in the workspace.
inline Operand add_conversion_step(PlanBuilder& plan, const Group& group, const Operand& source,
                                   DType dtype) {
  Operand converted = plan.workspace.allocate(dtype, source.shape);
  Choice(engines::pointwise)
      .emit(copy_group(*group.problem, group.anchor->inputs[0], source, converted), plan);
  return converted;
}

}  // namespace kiln
