// Renders a group's pointwise ops, loads and stores as the struct that tile/epilogue.cuh describes.
#pragma once

#include <algorithm>

#include "jit/codegen/frame.h"
#include "jit/codegen/plan_builder.h"

namespace kiln {

// TMA stores boxes of 16 rows, which are at most one swizzle wide.
inline int box_columns(const Operand& output, int chunk_columns) {
  return std::min(chunk_columns, 128 / output.element_bytes());
}

inline bool tma_can_store(const Operand& output, const Axis& contiguous) {
  return output.align >= 16 && output.stride(contiguous.index) == 1;
}

// Quantised data that is contiguous along the frame's rows is stored through the transposed frame.
inline bool is_transposed(const Operand& data, const Frame& frame) {
  return data.stride(frame.row.index) == 1;
}

// With `chunk_columns`, the outputs that TMA can store get tensor maps.
void render_epilogue(KernelBuilder& kernel, const FusionGroup& fusion, const Frame& frame,
                     int chunk_columns = 0);

// Adds a kernel that has an epilogue, and a launch for each kind of its fused reductions. Those reduce the
// first axis of the partial results that it stores.
void add_step_with_reductions(PlanBuilder& plan, KernelBuilder& kernel, const FusionGroup& fusion,
                              const Shape& partials_shape);

}  // namespace kiln
