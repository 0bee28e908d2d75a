// Splits a problem into groups, working back from the values that must reach memory.
#include "jit/engines/partition.h"

#include <algorithm>
#include <map>
#include <utility>

#include "jit/engines/aliases.h"
#include "jit/engines/chain.h"
#include "jit/engines/fusion.h"
#include "jit/engines/homes.h"
#include "jit/engines/operands.h"

namespace kiln {
namespace {

class Partitioner {
 public:
  explicit Partitioner(const Problem& problem) : problem_(problem), homes_(problem, result_) {}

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
    homes_.take_demands(node, rest);
    std::vector<Quantization> unapplied = std::move(quantizations_[node]);
    if (node < 0 || is_dequantize(problem_.nodes[node]))
      return add_later_groups(std::move(rest), std::move(unapplied));
    Group group{&problem_, kind_of(problem_.nodes[node]), &problem_.nodes[node]};
    group.totals = std::move(totals_[node]);
    if (group.kind == GroupKind::quantize) {
      hand_over_quantization(*group.anchor);
      return add_later_groups(std::move(rest), std::move(unapplied));
    }
    if (rest.empty() && unapplied.empty() && group.totals.empty()) return;

    int twin = -1;
    if (group.kind == GroupKind::matmul) {
      group.shape = problem_.values[group.anchor->outputs[0]].shape;
      twin = find_twin(problem_, homes_, node, results_of(group, with_operands(rest, unapplied)));
      // A product that folds totals keeps a kernel of its own.
      if (totals_.contains(twin)) twin = -1;
      if (twin >= 0) {
        group.twin = &problem_.nodes[twin];
        homes_.take_demands(twin, rest);
        for (Quantization& one : std::exchange(quantizations_[twin], {})) unapplied.push_back(std::move(one));
      }
      fuse_epilogue(group, rest, unapplied);
    } else {
      take_results(group, rest, unapplied);
    }
    add_later_groups(std::move(rest), std::move(unapplied));
    // Those groups ask for the anchors' results in turn.
    homes_.take_demands(node, group.stores);
    if (twin >= 0) homes_.take_demands(twin, group.stores);
    if (hand_over_reduction(group)) return;

    if (group.kind == GroupKind::matmul) add_epilogue(group);
    add_operands(group, homes_);
    result_.groups.push_back(std::move(group));
  }

  // Groups are gathered last first, so the quantising ones may read what the pointwise ones store.
  void add_later_groups(std::vector<Placement> stores, std::vector<Quantization> quantizations) {
    while (!quantizations.empty()) {
      const Placement operand{quantizations.front().value, quantizations.front().data};
      Group group{&problem_, GroupKind::quantize};
      group.shape = operand.operand.shape;
      group.quantizations =
          take_if(quantizations, [&](const Quantization& one) { return one.value == operand.value; });
      if (can_fuse(problem_, {operand}, 0)) {
        take_store_on_the_way(group, stores);
        add_epilogue(group);
      } else {
        group.loads = {{operand.value, result_.workspace.allocate(DType::f32, group.shape)}};
        stores.push_back(group.loads.front());
      }
      result_.groups.push_back(std::move(group));
    }
    while (!stores.empty()) {
      Group group{&problem_, GroupKind::pointwise};
      group.shape = stores.front().operand.shape;
      group.stores =
          take_if(stores, [&](const Placement& store) { return store.operand.shape == group.shape; });
      add_epilogue(group);
      result_.groups.push_back(std::move(group));
    }
  }

  // A value is quantised in the stage that can compute it.
  void hand_over_quantization(const Node& node) {
    const auto& op = std::get<QuantizeOp>(node.op);
    const Quantization one{node.inputs[0],
                           homes_.locate(node.outputs[QuantizeOp::data], op.dtype),
                           {homes_.locate(node.outputs[QuantizeOp::scales], op.scale_dtype), op.block}};
    std::vector<Quantization>& stage = quantizations_[last_anchor(problem_, {one.value, one.data})];
    stage.insert(stage.begin(), one);
  }

  // A product folds any reduction over all of a value of its epilogue, and attention the amax of its output.
  bool hand_over_reduction(const Group& group) {
    const auto* reduction = std::get_if<ReduceOp>(&group.anchor->op);
    if (reduction == nullptr) return false;
    const Placement result{group.anchor->inputs[0], group.stores.front().operand};
    const Shape& shape = problem_.values[result.value].shape;
    const int last = last_anchor(problem_, result);
    if (last < 0 || reduction->axes.size() != shape.size()) return false;

    Group taker{&problem_, kind_of(problem_.nodes[last]), &problem_.nodes[last]};
    if (totals_.contains(last)) taker.totals = totals_.at(last);
    const ValueId first_result = taker.anchor->outputs[0];
    const bool folds = taker.kind == GroupKind::matmul
                           ? shape == problem_.values[first_result].shape &&
                                 can_fuse(problem_, results_of(taker, {result}), 1)
                           : taker.kind == GroupKind::attention && reduction->kind == Reduction::amax &&
                                 result.value == first_result;
    if (folds) totals_[last].push_back({reduction->kind, result.value, result.operand});
    return folds;
  }

  void add_epilogue(Group& group) {
    Chain chain = chain_of(problem_, results_of(group, group.stores));
    for (const ValueId product : group.products()) chain.leaves.erase(product);
    for (const int node : chain.nodes) group.epilogue.push_back(&problem_.nodes[node]);
    for (const ValueId leaf : chain.leaves)
      group.loads.push_back({leaf, homes_.locate_scaled(leaf, homes_.exact_dtype(leaf))});
  }

  const Problem& problem_;
  std::map<int, std::vector<Total>> totals_;                // by the node that folds them
  std::map<int, std::vector<Quantization>> quantizations_;  // by the last anchor that they need
  Partition result_;
  Homes homes_;
};

}  // namespace

Partition partition(const Problem& problem) { return Partitioner(problem).run(); }

}  // namespace kiln
