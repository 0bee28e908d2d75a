// Splits a problem into groups, working back from the values that must reach memory.
#include "jit/fusion/partition.h"

#include <algorithm>
#include <map>
#include <utility>

#include "jit/fusion/buffers.h"
#include "jit/fusion/chain.h"
#include "jit/fusion/views.h"

namespace kiln {
namespace {

// A row kernel keeps the sums of its columns in registers.
constexpr std::int64_t most_summed_columns = 16384;

// Moves the items that satisfy `wanted` out of `items`, asking about each once and in order.
template <class Item, class Predicate>
std::vector<Item> take_if(std::vector<Item>& items, Predicate wanted) {
  std::vector<Item> taken;
  std::vector<Item> left;
  for (Item& item : items) (wanted(item) ? taken : left).push_back(std::move(item));
  items = std::move(left);
  return taken;
}

// The dtype in which an anchor reads an input that is computed.
DType operand_dtype(const Node& anchor, ValueId input = no_value) {
  if (const auto* matmul = std::get_if<MatmulOp>(&anchor.op)) return matmul->operand_dtype;
  if (const auto* grouped = std::get_if<GroupedMatmulOp>(&anchor.op)) return grouped->operand_dtype;
  const AttentionOp* attention = attention_of(anchor.op);
  if (attention != nullptr && input != anchor.inputs[AttentionOp::saved_lse]) return attention->operand_dtype;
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

// A bias that is computed might need the other GEMM's result.
bool shares_groups(const Problem& problem, const Node& dual, const Node& gemm) {
  const ValueId bias = gemm.inputs[GroupedMatmulOp::bias];
  return dual.inputs[GroupedMatmulOp::offsets] == gemm.inputs[GroupedMatmulOp::offsets] &&
         (bias == no_value || is_given(problem, bias));
}

// Removes the scales that do not change along an axis, and returns them.
std::vector<Scales> take_invariant_scales(Operand& data, int axis) {
  const auto changes = [&](const Scales& scales) {
    return scales.layout == ScaleLayout::swizzled || scales.operand.stride(axis) != 0;
  };
  const auto first_invariant = std::stable_partition(data.scales.begin(), data.scales.end(), changes);
  std::vector<Scales> invariant(first_invariant, data.scales.end());
  data.scales.erase(first_invariant, data.scales.end());
  return invariant;
}

Operand as_row_of_each_group(Operand bias) {
  bias.shape.insert(bias.shape.end() - 1, 1);
  bias.strides.insert(bias.strides.end() - 1, 0);
  return bias;
}

void add_gemm_operands(FusionGroup& fusion, BufferAssignment& buffers) {
  const DType dtype = operand_dtype(*fusion.anchor);
  Operand left = buffers.locate_scaled(fusion.anchor->inputs[0], dtype);
  const std::vector<Scales> row_scales = take_invariant_scales(left, -1);
  fusion.operands.emplace_back(std::move(left));
  for (const Node* gemm : {fusion.anchor, fusion.dual}) {
    if (gemm == nullptr) continue;
    const std::optional<Operand> joined = joined_weights(*fusion.problem, gemm->inputs[1], dtype);
    Operand right = joined ? *joined : buffers.locate_scaled(gemm->inputs[1], dtype);
    ScaleAndBias outer{take_invariant_scales(right, -2)};
    outer.scales.insert(outer.scales.begin(), row_scales.begin(), row_scales.end());
    if (const auto* grouped = std::get_if<GroupedMatmulOp>(&gemm->op)) {
      const Expr count =
          grouped->form == GroupedMatmulOp::Form::packed_rows ? right.shape[0] : fusion.shape[0];
      fusion.grouping = {grouped->form, buffers.locate(gemm->inputs[GroupedMatmulOp::offsets], DType::i32),
                         count};
      if (const ValueId bias = gemm->inputs[GroupedMatmulOp::bias]; bias != no_value)
        outer.bias = as_row_of_each_group(buffers.locate(bias, DType::f32));
    }
    fusion.operands.emplace_back(std::move(right));
    fusion.scales_and_bias.push_back(std::move(outer));
  }
}

// The anchor just before a GEMM joins it in a dual GEMM if the results need both, and it multiplies the same
// left operand by an input of the same shape and layout. Returns its node, or -1.
int find_dual_gemm(const Problem& problem, BufferAssignment& buffers, int node,
                   const std::vector<Placement>& results) {
  int before = node - 1;
  const auto needs_no_kernel = [&](const Node& between) {
    return is_dequantize(between) || is_view(between) ? is_given(problem, between.outputs[0])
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

// Sets the ops that the group evaluates at each element, and what they load.
void add_chain(FusionGroup& fusion, const Chain& chain, BufferAssignment& buffers) {
  for (const int node : chain.nodes) fusion.epilogue.push_back(&fusion.problem->nodes[node]);
  const bool is_in_attention = fusion.anchor != nullptr && attention_of(fusion.anchor->op) != nullptr;
  for (const ValueId leaf : chain.leaves) {
    fusion.loads.push_back({leaf, is_in_attention ? buffers.locate_scaled(leaf, buffers.exact_dtype(leaf))
                                                  : buffers.locate_load(leaf)});
  }
}

// Sets the group's operands; for a GEMM, its grouping, scales and bias; and for attention, its functions.
void add_operands(FusionGroup& fusion, BufferAssignment& buffers) {
  if (fusion.kind == FusionKind::matmul) return add_gemm_operands(fusion, buffers);
  std::span inputs = fusion.anchor->inputs;
  if (attention_of(fusion.anchor->op) != nullptr) {
    add_chain(fusion, pointwise_chain(*fusion.problem, inputs.subspan(AttentionOp::bias)), buffers);
    inputs = inputs.first(AttentionOp::bias);
  }
  for (const ValueId input : inputs) {
    fusion.operands.push_back(
        input == no_value ? std::nullopt
                          : std::optional(buffers.locate(input, operand_dtype(*fusion.anchor, input))));
  }
}

// A result that other groups load, unrounded.
bool is_intermediate(const Placement& store, const std::vector<ValueId>& results,
                     const BufferAssignment& buffers) {
  return buffers.is_unrounded_intermediate(store) &&
         std::count(results.begin(), results.end(), store.value) > 0;
}

// These stores, and the values that these quantisations read.
std::vector<Placement> with_operands(std::vector<Placement> stores,
                                     const std::vector<Quantization>& quantizations) {
  for (const Quantization& one : quantizations) stores.push_back({one.value, one.data});
  return stores;
}

// These stores, and the values of the group's reductions and quantisations.
std::vector<Placement> results_of(const FusionGroup& fusion, std::vector<Placement> stores) {
  for (const FusedReduction& one : fusion.reductions) stores.push_back({one.value, one.destination});
  return with_operands(std::move(stores), fusion.quantizations);
}

// A GEMM takes as many as its epilogue has room for.
void fuse_epilogue(FusionGroup& fusion, std::vector<Placement>& stores,
                   std::vector<Quantization>& quantizations, const BufferAssignment& buffers) {
  const std::vector<ValueId> accumulators = fusion.accumulators();
  const auto try_adding = [&](auto& list, const auto& item, const Shape& shape) {
    list.push_back(item);
    const bool fits = shape == fusion.shape &&
                      can_fuse(*fusion.problem, results_of(fusion, fusion.stores), std::ssize(accumulators));
    if (!fits) list.pop_back();
    return fits;
  };
  fusion.stores =
      take_if(stores, [&](const Placement& store) { return is_intermediate(store, accumulators, buffers); });
  take_if(stores,
          [&](const Placement& store) { return try_adding(fusion.stores, store, store.operand.shape); });
  take_if(quantizations,
          [&](const Quantization& one) { return try_adding(fusion.quantizations, one, one.data.shape); });
}

// The other anchors write each result once. One with several uses goes through the workspace in f32.
void take_results(FusionGroup& fusion, std::vector<Placement>& stores,
                  const std::vector<Quantization>& quantizations,
                  const std::vector<FusedReduction>& column_reductions, const BufferAssignment& buffers) {
  const std::vector<ValueId>& results = fusion.anchor->outputs;
  std::vector<Placement> all = with_operands(stores, quantizations);
  for (const FusedReduction& one : column_reductions) all.push_back({one.value, one.destination});
  fusion.stores = take_if(stores, [&](const Placement& store) {
    const auto uses = [&](const Placement& other) {
      return chain_of(*fusion.problem, {other}).leaves.contains(store.value);
    };
    const bool is_result = std::count(results.begin(), results.end(), store.value) > 0;
    return is_intermediate(store, results, buffers) || (is_result && store.operand.element_bytes() > 1 &&
                                                        std::count_if(all.begin(), all.end(), uses) == 1);
  });
}

// A quantising kernel has registers for one more value: a step of the chain that it computes anyway.
void take_store_on_the_way(FusionGroup& fusion, std::vector<Placement>& stores) {
  const Chain chain = chain_of(*fusion.problem, results_of(fusion, {}));
  const auto found = std::find_if(stores.begin(), stores.end(), [&](const Placement& store) {
    return store.operand.shape == fusion.shape && store.operand.is_strided() &&
           chain.nodes.contains(fusion.problem->values[store.value].producer);
  });
  if (found == stores.end()) return;
  fusion.stores = {*found};
  stores.erase(found);
}

class Partitioner {
 public:
  explicit Partitioner(const Problem& problem) : problem_(problem), buffers_(problem, result_) {}

  Partition run() {
    // A stage only asks for values of earlier stages, so its demands are complete when its turn comes.
    for (int node = std::ssize(problem_.nodes) - 1; node >= -1; --node) build_stage(node);
    std::reverse(result_.groups.begin(), result_.groups.end());
    protect_aliases(problem_, result_);
    return std::move(result_);
  }

 private:
  // The anchor's group stores what it can, and pointwise groups after it store the rest.
  void build_stage(int node) {
    std::vector<Placement> rest;
    buffers_.take_demands(node, rest);
    std::vector<Quantization> unapplied = std::move(quantizations_[node]);
    column_reductions_ = std::move(staged_column_reductions_[node]);
    if (node < 0 || kind_of(problem_.nodes[node]) == FusionKind::pointwise ||
        is_row_reduction(problem_, problem_.nodes[node]))
      return add_later_groups(std::move(rest), std::move(unapplied));
    FusionGroup fusion{&problem_, kind_of(problem_.nodes[node]), &problem_.nodes[node]};
    fusion.reductions = std::move(reductions_[node]);
    if (fusion.kind == FusionKind::quantize) {
      fuse_quantization(*fusion.anchor);
      return add_later_groups(std::move(rest), std::move(unapplied));
    }
    if (rest.empty() && unapplied.empty() && fusion.reductions.empty() && column_reductions_.empty()) return;

    int dual = -1;
    if (fusion.kind == FusionKind::matmul) {
      fusion.shape = problem_.values[fusion.anchor->outputs[0]].shape;
      dual = find_dual_gemm(problem_, buffers_, node, results_of(fusion, with_operands(rest, unapplied)));
      // A GEMM with fused reductions keeps a kernel of its own.
      if (reductions_.contains(dual)) dual = -1;
      if (dual >= 0) {
        fusion.dual = &problem_.nodes[dual];
        buffers_.take_demands(dual, rest);
        for (FusedReduction& one : std::exchange(staged_column_reductions_[dual], {}))
          column_reductions_.push_back(std::move(one));
        for (Quantization& one : std::exchange(quantizations_[dual], {})) unapplied.push_back(std::move(one));
      }
      fuse_epilogue(fusion, rest, unapplied, buffers_);
    } else {
      take_results(fusion, rest, unapplied, column_reductions_, buffers_);
    }
    add_later_groups(std::move(rest), std::move(unapplied));
    // Those groups ask for the anchors' results in turn.
    buffers_.take_demands(node, fusion.stores);
    if (dual >= 0) buffers_.take_demands(dual, fusion.stores);
    if (fuse_column_reduction(fusion) || fuse_reduction(fusion)) return;

    if (fusion.kind == FusionKind::matmul) add_epilogue(fusion);
    add_operands(fusion, buffers_);
    result_.groups.push_back(std::move(fusion));
  }

  // Groups are gathered last first, so the quantising ones may read what the pointwise ones store.
  void add_later_groups(std::vector<Placement> stores, std::vector<Quantization> quantizations) {
    while (const std::optional<Shape> rows = find_rows(stores, quantizations)) {
      const auto has_rows = [&](const auto& one) { return chain_shape(problem_, one.value) == *rows; };
      FusionGroup fusion{&problem_, FusionKind::row};
      fusion.shape = *rows;
      fusion.stores = take_if(stores, has_rows);
      fusion.quantizations = take_if(quantizations, has_rows);
      fusion.reductions = take_if(column_reductions_, has_rows);
      add_epilogue(fusion);
      result_.groups.push_back(std::move(fusion));
    }
    while (!quantizations.empty()) {
      const Placement operand{quantizations.front().value, quantizations.front().data};
      FusionGroup fusion{&problem_, FusionKind::quantize};
      fusion.shape = operand.operand.shape;
      fusion.quantizations =
          take_if(quantizations, [&](const Quantization& one) { return one.value == operand.value; });
      if (can_fuse(problem_, {operand}, 0)) {
        take_store_on_the_way(fusion, stores);
        add_epilogue(fusion);
      } else {
        fusion.loads = {{operand.value, result_.workspace.allocate(DType::f32, fusion.shape)}};
        stores.push_back(fusion.loads.front());
      }
      result_.groups.push_back(std::move(fusion));
    }
    while (!stores.empty()) {
      FusionGroup fusion{&problem_, FusionKind::pointwise};
      fusion.shape = stores.front().operand.shape;
      fusion.stores =
          take_if(stores, [&](const Placement& store) { return store.operand.shape == fusion.shape; });
      add_epilogue(fusion);
      result_.groups.push_back(std::move(fusion));
    }
  }

  // The shape of a row group that the stage still needs.
  std::optional<Shape> find_rows(const std::vector<Placement>& stores,
                                 const std::vector<Quantization>& quantizations) const {
    if (!column_reductions_.empty()) return chain_shape(problem_, column_reductions_.front().value);
    for (const Placement& result : with_operands(stores, quantizations)) {
      if (chain_of(problem_, {result}).reduces_rows) return chain_shape(problem_, result.value);
    }
    return std::nullopt;
  }

  // A row group also sums down its columns, as the gradient of a norm's weight needs.
  bool fuse_column_reduction(const FusionGroup& fusion) {
    const auto* reduction = std::get_if<ReduceOp>(&fusion.anchor->op);
    if (reduction == nullptr || reduction->kind != Reduction::sum) return false;
    const Placement result{fusion.anchor->inputs[0],
                           without_reduced_axes(fusion.stores.front().operand, *reduction)};
    const Shape& shape = problem_.values[result.value].shape;
    if (shape.size() < 2 || reduction->axes.size() + 1 != shape.size() ||
        reduction->axes.back() + 2 != std::ssize(shape))
      return false;
    const std::int64_t columns = shape.back().as_constant().value_or(0);
    if (columns < 2 || columns > most_summed_columns || !has_row_group(shape, result)) return false;
    staged_column_reductions_[last_anchor(problem_, result)].push_back(
        {reduction->kind, result.value, result.operand});
    return true;
  }

  // Whether a row group of this shape will run in the stage that can compute `result`.
  bool has_row_group(const Shape& rows, const Placement& result) const {
    const auto needs_one = [&](const Placement& one) {
      return chain_of(problem_, {one}).reduces_rows && chain_shape(problem_, one.value) == rows;
    };
    const std::vector<Placement>& others = buffers_.demands(last_anchor(problem_, result));
    return needs_one(result) || std::any_of(others.begin(), others.end(), needs_one);
  }

  // A value is quantised in the stage that can compute it.
  void fuse_quantization(const Node& node) {
    const auto& op = std::get<QuantizeOp>(node.op);
    const Quantization one{node.inputs[0],
                           buffers_.locate(node.outputs[QuantizeOp::data], op.dtype),
                           {buffers_.locate(node.outputs[QuantizeOp::scales], op.scale_dtype), op.block}};
    std::vector<Quantization>& stage = quantizations_[last_anchor(problem_, {one.value, one.data})];
    stage.insert(stage.begin(), one);
  }

  // A GEMM fuses any reduction over all of a value of its epilogue, and attention the amax of its output.
  bool fuse_reduction(const FusionGroup& fusion) {
    const auto* reduction = std::get_if<ReduceOp>(&fusion.anchor->op);
    if (reduction == nullptr) return false;
    const Placement result{fusion.anchor->inputs[0],
                           without_reduced_axes(fusion.stores.front().operand, *reduction)};
    const Shape& shape = problem_.values[result.value].shape;
    const int last = last_anchor(problem_, result);
    if (last < 0 || reduction->axes.size() != shape.size() || reduction->kind == Reduction::mean)
      return false;

    FusionGroup taker{&problem_, kind_of(problem_.nodes[last]), &problem_.nodes[last]};
    if (reductions_.contains(last)) taker.reductions = reductions_.at(last);
    const ValueId first_result = taker.anchor->outputs[0];
    const bool fuses = taker.kind == FusionKind::matmul
                           ? shape == problem_.values[first_result].shape &&
                                 can_fuse(problem_, results_of(taker, {result}), 1)
                           : taker.kind == FusionKind::attention && reduction->kind == Reduction::amax &&
                                 result.value == first_result;
    if (fuses) reductions_[last].push_back({reduction->kind, result.value, result.operand});
    return fuses;
  }

  void add_epilogue(FusionGroup& fusion) {
    Chain chain = chain_of(problem_, results_of(fusion, fusion.stores));
    for (const ValueId gemm : fusion.accumulators()) chain.leaves.erase(gemm);
    add_chain(fusion, chain, buffers_);
  }

  const Problem& problem_;
  std::map<int, std::vector<FusedReduction>> reductions_;   // by the node whose kernel computes them
  std::map<int, std::vector<Quantization>> quantizations_;  // by the last anchor that they need
  std::map<int, std::vector<FusedReduction>> staged_column_reductions_;  // likewise
  std::vector<FusedReduction> column_reductions_;                        // of the stage that is being built
  Partition result_;
  BufferAssignment buffers_;
};

}  // namespace

Partition partition(const Problem& problem) { return Partitioner(problem).run(); }

}  // namespace kiln
