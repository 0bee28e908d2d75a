// Sees the tensors of a group as a batch of matrices.
#include "jit/engines/frame.h"

#include <algorithm>
#include <numeric>

#include "jit/support/format.h"

namespace kiln {

Expr Frame::matrices() const {
  Expr count = 1;
  for (const Axis& axis : batch) count = count * axis.extent;
  return count;
}

std::vector<Axis> long_axes(const Shape& shape) {
  std::vector<Axis> axes;
  for (int index = -static_cast<int>(shape.size()); index < 0; ++index) {
    if (shape.end()[index] != 1) axes.push_back({index, shape.end()[index]});
  }
  return axes;
}

std::string render_extents(KernelBuilder& kernel, std::string_view prefix, const Frame& frame) {
  const std::string rows = kernel.size(fmt::format("{}rows", prefix), frame.row.extent);
  const std::string columns = kernel.size(fmt::format("{}columns", prefix), frame.column.extent);
  std::vector<std::string> batch;
  for (const Axis& axis : frame.batch)
    batch.push_back(kernel.size(fmt::format("{}batch{}", prefix, batch.size()), axis.extent));
  return fmt::format("static Position<{}> extents(const Params& params) {{ return {{{}, {}, {{{}}}}}; }}",
                     batch.size(), rows, columns, join(batch));
}

std::string render_view(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                        const Frame& frame, std::string_view rows, std::string_view columns) {
  std::string base = kernel.address(name, operand.dtype, operand.location);
  for (std::size_t i = 0; i < frame.batch.size(); ++i) {
    const Expr stride = operand.stride(frame.batch[i].index);
    if (stride == 0) continue;
    base += fmt::format(" + at.batch[{}] * {}", i,
                        kernel.stride_or_literal(fmt::format("{}_batch{}_stride", name, i), stride));
  }
  const Expr column_stride = operand.stride(frame.column.index);
  const std::int64_t vector = column_stride == 1 ? std::gcd(frame.column.extent.as_constant().value_or(1),
                                                            operand.align / operand.element_bytes())
                                                 : 1;
  const std::string row_step =
      kernel.stride_or_literal(name + "_row_stride", operand.stride(frame.row.index));
  const std::string column_step = kernel.stride_or_literal(name + "_column_stride", column_stride);
  return fmt::format("View<{}, {}>{{{}, {}, {}, {}, {}}}", dtype_name(operand.dtype), vector, base, row_step,
                     column_step, rows, columns);
}

TensorMapRecipe map_recipe(const Operand& operand, const Frame& frame, int box_rows, int box_columns) {
  const int element_bytes = operand.element_bytes();
  TensorMapRecipe recipe{.element_bytes = element_bytes,
                         .extents = {frame.column.extent},
                         .box = {box_columns},
                         .swizzle_bytes = box_columns * element_bytes,
                         .l2_promotion_bytes = 128};
  const auto add_axis = [&](const Axis& axis, int box) {
    const Expr stride = operand.stride(axis.index);
    recipe.extents.push_back(stride == 0 ? 1 : axis.extent);
    recipe.byte_strides.push_back(stride == 0 ? 16 : stride * element_bytes);
    recipe.box.push_back(box);
  };
  add_axis(frame.row, box_rows);
  std::for_each(frame.batch.rbegin(), frame.batch.rend(), [&](const Axis& axis) { add_axis(axis, 1); });
  return recipe;
}

}  // namespace kiln
