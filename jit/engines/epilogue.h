// Renders a group's pointwise ops, loads and stores as the struct that tile/epilogue.cuh describes.
#pragma once

#include "jit/engines/frame.h"
#include "jit/engines/plan_builder.h"

namespace kiln {

// With `box_columns`, outputs are stored by TMA, in boxes of 16 rows; without, through Views.
void render_epilogue(KernelBuilder& kernel, const Group& group, const Frame& frame, int box_columns = 0);

// Adds a kernel that has an epilogue, and the launches that fold the totals which `warps` of each block
// leave.
void add_step_with_totals(PlanBuilder& plan, KernelBuilder& kernel, const Group& group, int warps);

}  // namespace kiln
