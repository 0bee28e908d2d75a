// What joins a fusion group: its anchor's operands, a second GEMM, and the stores that its kernel can take.
#include "jit/fusion/fuse.h"
#include <algorithm>
#include <utility>
#include "jit/fusion/chain.h"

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
bool shares_groups(const Problem& problem, const Node& dual, const Node& gemm) {
  const ValueId bias = gemm.inputs[GroupedMatmulOp::bias];
  return dual.inputs[GroupedMatmulOp::offsets] == gemm.inputs[GroupedMatmulOp::offsets] &&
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

void add_factors(FusionGroup& fusion, BufferAssignment& buffers) {
  const DType dtype = operand_dtype(*fusion.anchor);
  Operand left = buffers.locate_scaled(fusion.anchor->inputs[0], dtype);
  const std::vector<Scales> row_scales = take_steady_scales(left, -1);
  fusion.operands.emplace_back(std::move(left));
  for (const Node* gemm : {fusion.anchor, fusion.dual}) {
    if (gemm == nullptr) continue;
    Operand right = buffers.locate_scaled(gemm->inputs[1], dtype);
    ScaleAndBias finish{take_steady_scales(right, -2)};
    finish.scales.insert(finish.scales.begin(), row_scales.begin(), row_scales.end());
    if (const auto* grouped = std::get_if<GroupedMatmulOp>(&gemm->op)) {
      const Expr count =
          grouped->form == GroupedMatmulOp::Form::packed_rows ? right.shape[0] : fusion.shape[0];
      fusion.grouping = {grouped->form, buffers.locate(gemm->inputs[GroupedMatmulOp::offsets], DType::i32),
                         count};
      if (const ValueId bias = gemm->inputs[GroupedMatmulOp::bias]; bias != no_value)
        finish.bias = as_row_of_each_group(buffers.locate(bias, DType::f32));
    }
    fusion.operands.emplace_back(std::move(right));
    fusion.scales_and_bias.push_back(std::move(finish));
  }
}

}  // namespace

int find_dual_gemm(const Problem& problem, BufferAssignment& buffers, int node,
                   const std::vector<Placement>& results) {
  int before = node - 1;
  const auto needs_no_kernel = [&](const Node& between) {
    return is_dequantize(between) ? is_given(problem, between.outputs[0])
                                  : kind_of(between) == FusionKind::pointwise;
  };
  while (before >= 0 && needs_no_kernel(problem.nodes[before])) --before;
  if (before < 0) return -1;
  const Node& gemm = problem.nodes[node];
  const Node& dual = problem.nodes[before];
  const bool is_grouped = std::holds_alternative<GroupedMatmulOp>(gemm.op);
  if (op_text(dual.op) != op_text(gemm.op) || dual.inputs[0] != gemm.inputs[0] ||
      (is_grouped && !shares_groups(problem, dual, gemm)) ||
      !chain_of(problem, results).leaves.contains(dual.outputs[0])) {
    return -1;
  }
  const ValueId first = gemm.inputs[1];
  const ValueId second = dual.inputs[1];
  return is_given(problem, first) && is_given(problem, second) &&
                 are_alike(buffers.locate_scaled(first, DType::f32),
                           buffers.locate_scaled(second, DType::f32))
             ? before
             : -1;
}

void add_operands(FusionGroup& fusion, BufferAssignment& buffers) {
  if (fusion.kind == FusionKind::matmul) return add_factors(fusion, buffers);
  for (const ValueId input : fusion.anchor->inputs) {
    fusion.operands.push_back(
        input == no_value ? std::nullopt
                          : std::optional(buffers.locate(input, operand_dtype(*fusion.anchor, input))));
  }
}

namespace {

// A result that other groups load, unrounded.
bool is_intermediate(const Placement& store, const std::vector<ValueId>& results) {
  return store.operand.location.tensor == Location::workspace && store.operand.dtype == DType::f32 &&
         std::count(results.begin(), results.end(), store.value) > 0;
}

}  // namespace

std::vector<Placement> results_of(const FusionGroup& fusion, std::vector<Placement> stores) {
  for (const FusedReduction& total : fusion.reductions) stores.push_back({total.value, total.destination});
  return with_operands(std::move(stores), fusion.quantizations);
}

std::vector<Placement> with_operands(std::vector<Placement> stores,
                                     const std::vector<Quantization>& quantizations) {
  for (const Quantization& one : quantizations) stores.push_back({one.value, one.data});
  return stores;
}

void fuse_epilogue(FusionGroup& fusion, std::vector<Placement>& stores,
                   std::vector<Quantization>& quantizations) {
  const std::vector<ValueId> products = fusion.products();
  const auto try_adding = [&](auto& list, const auto& item, const Shape& shape) {
    list.push_back(item);
    const bool fits = shape == fusion.shape &&
                      can_fuse(*fusion.problem, results_of(fusion, fusion.stores), std::ssize(products));
    if (!fits) list.pop_back();
    return fits;
  };
  fusion.stores = take_if(stores, [&](const Placement& store) { return is_intermediate(store, products); });
  take_if(stores,
          [&](const Placement& store) { return try_adding(fusion.stores, store, store.operand.shape); });
  take_if(quantizations,
          [&](const Quantization& one) { return try_adding(fusion.quantizations, one, one.data.shape); });
}

void take_results(FusionGroup& fusion, std::vector<Placement>& stores,
                  const std::vector<Quantization>& quantizations) {
  const std::vector<ValueId>& results = fusion.anchor->outputs;
  const std::vector<Placement> all = with_operands(stores, quantizations);
  fusion.stores = take_if(stores, [&](const Placement& store) {
    const auto uses = [&](const Placement& other) {
      return chain_of(*fusion.problem, {other}).leaves.contains(store.value);
    };
    const bool is_result = std::count(results.begin(), results.end(), store.value) > 0;
    return is_intermediate(store, results) || (is_result && store.operand.element_bytes() > 1 &&
                                               std::count_if(all.begin(), all.end(), uses) == 1);
  });
}

void take_store_on_the_way(FusionGroup& fusion, std::vector<Placement>& stores) {
  const Chain chain = chain_of(*fusion.problem, results_of(fusion, {}));
  const auto found = std::find_if(stores.begin(), stores.end(), [&](const Placement& store) {
    return store.operand.shape == fusion.shape &&
           chain.nodes.contains(fusion.problem->values[store.value].producer);
  });
  if (found == stores.end()) return;
  fusion.stores = {*found};
  stores.erase(found);
}

}  // namespace kiln
