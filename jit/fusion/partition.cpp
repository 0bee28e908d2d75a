// Splits a problem into groups, working back from the values that must reach memory.
#include "jit/fusion/partition.h"

#include <algorithm>
#include <map>
#include <utility>

#include "jit/fusion/buffers.h"
#include "jit/fusion/chain.h"
#include "jit/fusion/fuse.h"

namespace kiln {
namespace {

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
    if (node < 0 || is_dequantize(problem_.nodes[node]))
      return add_later_groups(std::move(rest), std::move(unapplied));
    FusionGroup fusion{&problem_, kind_of(problem_.nodes[node]), &problem_.nodes[node]};
    fusion.reductions = std::move(totals_[node]);
    if (fusion.kind == FusionKind::quantize) {
      hand_over_quantization(*fusion.anchor);
      return add_later_groups(std::move(rest), std::move(unapplied));
    }
    if (rest.empty() && unapplied.empty() && fusion.reductions.empty()) return;

    int dual = -1;
    if (fusion.kind == FusionKind::matmul) {
      fusion.shape = problem_.values[fusion.anchor->outputs[0]].shape;
      dual = find_dual_gemm(problem_, buffers_, node, results_of(fusion, with_operands(rest, unapplied)));
      // A product that folds totals keeps a kernel of its own.
      if (totals_.contains(dual)) dual = -1;
      if (dual >= 0) {
        fusion.dual = &problem_.nodes[dual];
        buffers_.take_demands(dual, rest);
        for (Quantization& one : std::exchange(quantizations_[dual], {})) unapplied.push_back(std::move(one));
      }
      fuse_epilogue(fusion, rest, unapplied);
    } else {
      take_results(fusion, rest, unapplied);
    }
    add_later_groups(std::move(rest), std::move(unapplied));
    // Those groups ask for the anchors' results in turn.
    buffers_.take_demands(node, fusion.stores);
    if (dual >= 0) buffers_.take_demands(dual, fusion.stores);
    if (hand_over_reduction(fusion)) return;

    if (fusion.kind == FusionKind::matmul) add_epilogue(fusion);
    add_operands(fusion, buffers_);
    result_.groups.push_back(std::move(fusion));
  }

  // Groups are gathered last first, so the quantising ones may read what the pointwise ones store.
  void add_later_groups(std::vector<Placement> stores, std::vector<Quantization> quantizations) {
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

  // A value is quantised in the stage that can compute it.
  void hand_over_quantization(const Node& node) {
    const auto& op = std::get<QuantizeOp>(node.op);
    const Quantization one{node.inputs[0],
                           buffers_.locate(node.outputs[QuantizeOp::data], op.dtype),
                           {buffers_.locate(node.outputs[QuantizeOp::scales], op.scale_dtype), op.block}};
    std::vector<Quantization>& stage = quantizations_[last_anchor(problem_, {one.value, one.data})];
    stage.insert(stage.begin(), one);
  }

  // A product folds any reduction over all of a value of its epilogue, and attention the amax of its output.
  bool hand_over_reduction(const FusionGroup& fusion) {
    const auto* reduction = std::get_if<ReduceOp>(&fusion.anchor->op);
    if (reduction == nullptr) return false;
    const Placement result{fusion.anchor->inputs[0], fusion.stores.front().operand};
    const Shape& shape = problem_.values[result.value].shape;
    const int last = last_anchor(problem_, result);
    if (last < 0 || reduction->axes.size() != shape.size()) return false;

    FusionGroup taker{&problem_, kind_of(problem_.nodes[last]), &problem_.nodes[last]};
    if (totals_.contains(last)) taker.reductions = totals_.at(last);
    const ValueId first_result = taker.anchor->outputs[0];
    const bool folds = taker.kind == FusionKind::matmul
                           ? shape == problem_.values[first_result].shape &&
                                 can_fuse(problem_, results_of(taker, {result}), 1)
                           : taker.kind == FusionKind::attention && reduction->kind == Reduction::amax &&
                                 result.value == first_result;
    if (folds) totals_[last].push_back({reduction->kind, result.value, result.operand});
    return folds;
  }

  void add_epilogue(FusionGroup& fusion) {
    Chain chain = chain_of(problem_, results_of(fusion, fusion.stores));
    for (const ValueId gemm : fusion.products()) chain.leaves.erase(gemm);
    for (const int node : chain.nodes) fusion.epilogue.push_back(&problem_.nodes[node]);
    for (const ValueId leaf : chain.leaves)
      fusion.loads.push_back({leaf, buffers_.locate_scaled(leaf, buffers_.exact_dtype(leaf))});
  }

  const Problem& problem_;
  std::map<int, std::vector<FusedReduction>> totals_;       // by the node that folds them
  std::map<int, std::vector<Quantization>> quantizations_;  // by the last anchor that they need
  Partition result_;
  BufferAssignment buffers_;
};

}  // namespace

Partition partition(const Problem& problem) { return Partitioner(problem).run(); }

}  // namespace kiln
