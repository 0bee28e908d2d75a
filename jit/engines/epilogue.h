// Renders a group's pointwise ops, loads and stores as the struct that tile/epilogue.cuh describes.
#pragma once

#include <algorithm>

#include "jit/engines/frame.h"
#include "jit/engines/plan_builder.h"

namespace kiln {

// The boxes of 16 rows in which TMA stores outputs.
struct StoreBoxes {
  int columns = 0;  // at most; 0 stores everything through Views
  int bytes = 0;    // of a row, at most

  int columns_of(const Operand& output) const { return std::min(columns, bytes / output.element_bytes()); }
};

inline bool tma_can_store(const Operand& output, const Axis& contiguous) {
  return output.align >= 16 && output.stride(contiguous.index) == 1;
}

// Quantised data that is contiguous along the frame's rows is stored through the transposed frame.
inline bool is_transposed(const Operand& data, const Frame& frame) {
  return data.stride(frame.row.index) == 1;
}

void render_epilogue(KernelBuilder& kernel, const Group& group, const Frame& frame,
                     const StoreBoxes& boxes = {});

// Adds a kernel that has an epilogue, and the launches that fold the totals which `warps` of each block
// leave.
void add_step_with_totals(PlanBuilder& plan, KernelBuilder& kernel, const Group& group, int warps);

}  // namespace kiln
