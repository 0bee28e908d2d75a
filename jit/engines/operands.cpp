// Finds the operands of a group's anchor, and a second product that can share a product's kernel.
#include "jit/engines/operands.h"

#include <algorithm>
#include <utility>

#include "jit/engines/chain.h"

namespace kiln {
namespace {

// The dtype in which an anchor reads an input that is computed.
DType operand_dtype(const Node& anchor, ValueId input = no_value) {
  if (const auto* matmul = std::get_if<MatmulOp>(&anchor.op)) return matmul->operand_dtype;
  if (const auto* grouped = std::get_if<GroupedMatmulOp>(&anchor.op)) return grouped->operand_dtype;
  if (const auto* attention = std::get_if<AttentionOp>(&anchor.op)) return attention->operand_dtype;
  const auto* backward = std::get_if<AttentionBackwardOp>(&anchor.op);
  if (backward != nullptr && input != anchor.inputs[AttentionBackwardOp::lse])
    return backward->forward.operand_dtype;
  return DType::f32;
}

// Whether one kernel can read both alike: they differ in addresses and in strides that are run-time values.
bool are_alike(const Operand& a, const Operand& b) {
  const auto same_kind = [](const Expr& x, const Expr& y) { return x.as_constant() == y.as_constant(); };
  const auto same_scales = [](const Scales& x, const Scales& y) {
    return x.block == y.block && x.layout == y.layout && are_alike(x.operand, y.operand);
  };
  return a.dtype == b.dtype && a.align == b.align && a.shape == b.shape &&
         std::equal(a.strides.begin(), a.strides.end(), b.strides.begin(), same_kind) &&
         std::equal(a.scales.begin(), a.scales.end(), b.scales.begin(), b.scales.end(), same_scales);
}

// A bias that is computed might need the twin's result.
bool shares_groups(const Problem& problem, const Node& twin, const Node& product) {
  const ValueId bias = product.inputs[GroupedMatmulOp::bias];
  return twin.inputs[GroupedMatmulOp::offsets] == product.inputs[GroupedMatmulOp::offsets] &&
         (bias == no_value || is_given(problem, bias));
}

// Removes the scales that do not change along an axis, and returns them.
std::vector<Scales> take_steady_scales(Operand& data, int axis) {
  const auto changes = [&](const Scales& scales) {
    return scales.layout == ScaleLayout::swizzled || scales.operand.stride(axis) != 0;
  };
  const auto first_steady = std::stable_partition(data.scales.begin(), data.scales.end(), changes);
  std::vector<Scales> steady(first_steady, data.scales.end());
  data.scales.erase(first_steady, data.scales.end());
  return steady;
}

Operand as_row_of_each_group(Operand bias) {
  bias.shape.insert(bias.shape.end() - 1, 1);
  bias.strides.insert(bias.strides.end() - 1, 0);
  return bias;
}

void add_factors(Group& group, Homes& homes) {
  const DType dtype = operand_dtype(*group.anchor);
  Operand left = homes.locate_scaled(group.anchor->inputs[0], dtype);
  const std::vector<Scales> row_scales = take_steady_scales(left, -1);
  group.operands.emplace_back(std::move(left));
  for (const Node* product : {group.anchor, group.twin}) {
    if (product == nullptr) continue;
    Operand right = homes.locate_scaled(product->inputs[1], dtype);
    ProductFinish finish{take_steady_scales(right, -2)};
    finish.scales.insert(finish.scales.begin(), row_scales.begin(), row_scales.end());
    if (const auto* grouped = std::get_if<GroupedMatmulOp>(&product->op)) {
      const Expr count =
          grouped->form == GroupedMatmulOp::Form::packed_rows ? right.shape[0] : group.shape[0];
      group.grouping = {grouped->form, homes.locate(product->inputs[GroupedMatmulOp::offsets], DType::i32),
                        count};
      if (const ValueId bias = product->inputs[GroupedMatmulOp::bias]; bias != no_value)
        finish.bias = as_row_of_each_group(homes.locate(bias, DType::f32));
    }
    group.operands.emplace_back(std::move(right));
    group.finishes.push_back(std::move(finish));
  }
}

}  // namespace

int find_twin(const Problem& problem, Homes& homes, int node, const std::vector<Placement>& results) {
  int before = node - 1;
  const auto needs_no_kernel = [&](const Node& between) {
    return is_dequantize(between) ? is_given(problem, between.outputs[0])
                                  : kind_of(between) == GroupKind::pointwise;
  };
  while (before >= 0 && needs_no_kernel(problem.nodes[before])) --before;
  if (before < 0) return -1;
  const Node& product = problem.nodes[node];
  const Node& twin = problem.nodes[before];
  const bool is_grouped = std::holds_alternative<GroupedMatmulOp>(product.op);
  if (op_text(twin.op) != op_text(product.op) || twin.inputs[0] != product.inputs[0] ||
      (is_grouped && !shares_groups(problem, twin, product)) ||
      !chain_of(problem, results).leaves.contains(twin.outputs[0])) {
    return -1;
  }
  const ValueId first = product.inputs[1];
  const ValueId second = twin.inputs[1];
  return is_given(problem, first) && is_given(problem, second) &&
                 are_alike(homes.locate_scaled(first, DType::f32), homes.locate_scaled(second, DType::f32))
             ? before
             : -1;
}

void add_operands(Group& group, Homes& homes) {
  if (group.kind == GroupKind::matmul) return add_factors(group, homes);
  for (const ValueId input : group.anchor->inputs) {
    group.operands.push_back(input == no_value
                                 ? std::nullopt
                                 : std::optional(homes.locate(input, operand_dtype(*group.anchor, input))));
  }
}

}  // namespace kiln
