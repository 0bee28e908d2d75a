// Sees the tensors of a group as a batch of matrices.
#include "jit/codegen/frame.h"

#include <algorithm>
#include <numeric>

#include "jit/support/format.h"

namespace kiln {
namespace {

std::string render_stored(KernelBuilder& kernel, const std::string& name, const Operand& operand,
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
  return fmt::format("View<{}, {}>{{{}, {}, {}, {}, {}}}", device_type(operand.dtype), vector, base, row_step,
                     column_step, rows, columns);
}

template <class Index>
std::string render_offset(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                          Index index) {
  std::string offset = "i64{0}";
  for (int axis = -static_cast<int>(operand.shape.size()); axis < 0; ++axis) {
    if (operand.stride(axis) == 0) continue;
    offset +=
        fmt::format(" + {} * {}", index(axis),
                    kernel.stride_or_literal(fmt::format("{}_stride{}", name, -axis), operand.stride(axis)));
  }
  return offset;
}

std::string render_lookup(std::int64_t run, std::string_view rows, std::string_view columns,
                          std::string_view place) {
  return fmt::format("lookup<{}>({}, {}, [&params, at](u32 row, u32 column) {{ return {}; }})", run, rows,
                     columns, place);
}

// No strip is wider.
constexpr std::int64_t whole_strip = 128;

std::string render_joined(KernelBuilder& kernel, const std::string& name, const std::string& first,
                          const Continuation& continuation, const Frame& frame, std::string_view rows,
                          std::string_view columns) {
  const auto& [part, axis, start] = continuation;
  const std::int64_t total = frame.column.extent.as_constant().value_or(1);
  const std::int64_t run =
      axis == frame.column.index ? std::gcd(std::gcd(start.coefficient(), total), whole_strip) : whole_strip;
  const std::string second = render_stored(kernel, name, part, frame, rows, columns);
  const std::string shift = kernel.stride(name + "_shift", start * part.stride(axis));
  return fmt::format(
      "joined<{}>({}, {}.moved(-{}), [&params, at](int row, int column) {{ return {} >= {}; }})", run, first,
      second, shift, index_along(frame, axis), kernel.size(name + "_start", start));
}

std::string render_gathered(KernelBuilder& kernel, const std::string& name, const std::string& data,
                            const Operand& operand, const Frame& frame, std::string_view rows,
                            std::string_view columns) {
  const auto& [indices, extent, stride] = operand.indices.front();
  const std::string places = render_stored(kernel, name + "_indices", indices, frame, rows, columns);
  const std::string step = kernel.stride_or_literal(name + "_gathered_stride", stride);
  return fmt::format("gathered<{}>({}, {}, {}, {}, {})",
                     indices.stride(frame.column.index) == 0 ? whole_strip : 1, data, places,
                     kernel.size(name + "_gathered_extent", extent), step,
                     is_integral(operand.dtype) ? "-1.0f" : "__int_as_float(-1)");
}

}  // namespace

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

std::string index_along(const Frame& frame, int axis, std::string_view row, std::string_view column) {
  for (std::size_t i = 0; i < frame.batch.size(); ++i) {
    if (frame.batch[i].index == axis) return fmt::format("at.batch[{}]", i);
  }
  return std::string(axis == frame.row.index ? row : axis == frame.column.index ? column : "0");
}

int batch_mask(const Operand& operand, const std::vector<Axis>& batch) {
  int mask = 0;
  for (std::size_t i = 0; i < batch.size(); ++i) mask |= (operand.stride(batch[i].index) != 0 ? 1 : 0) << i;
  return mask;
}

std::string render_extents(KernelBuilder& kernel, std::string_view prefix, const Frame& frame) {
  const std::string rows = kernel.size(fmt::format("{}rows", prefix), frame.row.extent);
  const std::string columns = kernel.size(fmt::format("{}columns", prefix), frame.column.extent);
  std::vector<std::string> batch;
  batch.reserve(frame.batch.size());
  for (const Axis& axis : frame.batch)
    batch.push_back(kernel.size(fmt::format("{}batch{}", prefix, batch.size()), axis.extent));
  return fmt::format("static Position<{}> extents(const Params& params) {{ return {{{}, {}, {{{}}}}}; }}",
                     batch.size(), rows, columns, join(batch));
}

std::string render_view(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                        const Frame& frame, std::string_view rows, std::string_view columns) {
  std::string view;
  if (operand.dtype == DType::e2m1) {
    const std::string offset =
        render_offset(kernel, name, operand, [&](int axis) { return index_along(frame, axis); });
    view = render_lookup(
        1, rows, columns,
        fmt::format("Nibble{{{}, {}}}", kernel.address(name, operand.dtype, operand.location), offset));
  } else {
    view = render_stored(kernel, name, operand, frame, rows, columns);
  }
  for (std::size_t i = 0; i < operand.continuations.size(); ++i)
    view = render_joined(kernel, fmt::format("{}_part{}", name, i + 1), view, operand.continuations[i], frame,
                         rows, columns);
  if (!operand.indices.empty()) view = render_gathered(kernel, name, view, operand, frame, rows, columns);
  for (std::size_t i = 0; i < operand.scales.size(); ++i) {
    view = fmt::format(
        "scaled({}, {})", view,
        render_scales(kernel, fmt::format("{}_scales{}", name, i), operand.scales[i], frame, rows, columns));
  }
  return view;
}

std::string render_scales(KernelBuilder& kernel, const std::string& name, const Scales& scales,
                          const Frame& frame, std::string_view rows, std::string_view columns) {
  const auto block_index = [&](int axis) {
    const std::int64_t block = scales.block_along(axis);
    return block == 0 ? "0" : index_along(frame, axis) + (block == 1 ? "" : fmt::format(" / {}", block));
  };
  const auto swizzled_index = [&](int axis) {
    const std::string line = block_index(scales.line_axis());
    const std::string block = block_index(-3 - scales.line_axis());
    if (axis == -1) return fmt::format("swizzled_scale({}, {})", line, block);
    return axis == -2 ? block + " / 4" : axis == -3 ? line + " / 128" : block_index(axis + 1);
  };
  const Operand& operand = scales.operand;
  const std::string offset = scales.layout == ScaleLayout::linear
                                 ? render_offset(kernel, name, operand, block_index)
                                 : render_offset(kernel, name, operand, swizzled_index);
  return render_lookup(std::gcd(scales.block_along(frame.column.index), 128), rows, columns,
                       fmt::format("{} + {}", kernel.address(name, operand.dtype, operand.location), offset));
}

TensorMapRecipe map_recipe(const Operand& operand, const Frame& frame, const Expr& box_rows,
                           int box_columns) {
  const int element_bytes = operand.element_bytes();
  const int row_bytes = box_columns * element_bytes;
  TensorMapRecipe recipe{.element_bytes = element_bytes,
                         .extents = {frame.column.extent},
                         .box = {box_columns},
                         .swizzle_bytes = row_bytes > 16 ? row_bytes : 0,
                         .l2_promotion_bytes = 128};
  const auto add_axis = [&](const Axis& axis, const Expr& box) {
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
