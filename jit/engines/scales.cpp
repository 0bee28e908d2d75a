// What the partitioner needs to know about operands with scales.
#include "jit/engines/scales.h"

#include <algorithm>
#include <bit>

#include "jit/support/format.h"

namespace kiln {
namespace {

// The extent that the scales must have on one of their own axes.
Expr extent_needed(const Operand& data, const Scales& scales, int axis) {
  const auto blocks = [&](int data_axis) {
    const std::int64_t block = scales.block_along(data_axis);
    return block == 0 ? 1 : ceil_div(data.shape.end()[data_axis], block);
  };
  if (scales.layout == ScaleLayout::linear) return blocks(axis);
  if (axis == -1) return 512;
  if (axis == -2) return ceil_div(blocks(-3 - scales.line_axis()), 4);
  return axis == -3 ? ceil_div(blocks(scales.line_axis()), 128) : blocks(axis + 1);
}

bool holds(const std::vector<Scales>& all, int tensor) {
  return std::any_of(all.begin(), all.end(),
                     [&](const Scales& scales) { return scales.operand.location.tensor == tensor; });
}

}  // namespace

std::int64_t Quantization::block_along(int axis) const {
  if (data.stride(axis) == 0) return 1;
  const std::int64_t extent = data.shape.end()[axis].as_constant().value_or(0);
  const bool is_covered = scales.block_along(axis) == 0 && extent > 0 && extent <= max_extent / 2;
  return is_covered ? static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(extent))
                    : scales.block_along(axis);
}

void limit_scales(const Operand& data, std::vector<Limit>& limits) {
  const Scales& scales = data.scales.back();
  const Shape& shape = scales.operand.shape;
  for (int axis = -static_cast<int>(shape.size()); axis < 0; ++axis) {
    const Expr& extent = shape.end()[axis];
    const Expr needed = extent_needed(data, scales, axis);
    if (extent == needed || extent == 1) continue;
    const Limit limit{fmt::format("the number of blocks for each scale along axis {} of the scales",
                                  std::ssize(shape) + axis),
                      ceil_div(needed + 1, extent + 1), 0, 1};
    if (std::count(limits.begin(), limits.end(), limit) == 0) limits.push_back(limit);
  }
}

std::vector<Scales> take_steady_scales(Operand& data, int axis) {
  const auto changes = [&](const Scales& scales) {
    return scales.layout == ScaleLayout::swizzled || scales.operand.stride(axis) != 0;
  };
  const auto first_steady = std::stable_partition(data.scales.begin(), data.scales.end(), changes);
  std::vector<Scales> steady(first_steady, data.scales.end());
  data.scales.erase(first_steady, data.scales.end());
  return steady;
}

bool are_alike(const Operand& a, const Operand& b) {
  const auto same_kind = [](const Expr& x, const Expr& y) { return x.as_constant() == y.as_constant(); };
  const auto same_scales = [](const Scales& x, const Scales& y) {
    return x.block == y.block && x.layout == y.layout && are_alike(x.operand, y.operand);
  };
  return a.dtype == b.dtype && a.align == b.align && a.shape == b.shape &&
         std::equal(a.strides.begin(), a.strides.end(), b.strides.begin(), same_kind) &&
         std::equal(a.scales.begin(), a.scales.end(), b.scales.begin(), b.scales.end(), same_scales);
}

bool is_right_factor(const Problem& problem, ValueId value) {
  return std::any_of(problem.nodes.begin(), problem.nodes.end(), [&](const Node& node) {
    if (std::holds_alternative<DequantizeOp>(node.op))
      return node.inputs[0] == value && is_right_factor(problem, node.outputs[0]);
    return (std::holds_alternative<MatmulOp>(node.op) || std::holds_alternative<GroupedMatmulOp>(node.op)) &&
           node.inputs[1] == value;
  });
}

bool reads_aside(const Group& group, int tensor) {
  const auto in_finish = [&](const ProductFinish& finish) {
    return holds(finish.scales, tensor) || (finish.bias && finish.bias->location.tensor == tensor);
  };
  return (group.grouping && group.grouping->offsets.location.tensor == tensor) ||
         std::any_of(group.finishes.begin(), group.finishes.end(), in_finish) ||
         std::any_of(group.loads.begin(), group.loads.end(),
                     [&](const Placement& load) { return holds(load.operand.scales, tensor); }) ||
         std::any_of(group.operands.begin(), group.operands.end(),
                     [&](const auto& operand) { return operand && holds(operand->scales, tensor); });
}

}  // namespace kiln
