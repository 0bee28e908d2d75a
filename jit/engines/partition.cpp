// Splits a problem into groups, working back from the values that must reach memory.
#include "jit/engines/partition.h"

#include <algorithm>
#include <map>
#include <utility>

#include "jit/engines/aliases.h"
#include "jit/engines/chain.h"
#include "jit/engines/homes.h"
#include "jit/engines/scales.h"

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
      twin = find_twin(node, results_of(group, with_operands(rest, unapplied)));
      if (twin >= 0) {
        group.twin = &problem_.nodes[twin];
        homes_.take_demands(twin, rest);
        for (Quantization& one : std::exchange(quantizations_[twin], {})) unapplied.push_back(std::move(one));
      }
      fuse_stores(group, rest);
      fuse_quantizations(group, unapplied);
    } else {
      take_results(group, rest, unapplied);
    }
    add_later_groups(std::move(rest), std::move(unapplied));
    // Those groups ask for the anchors' results in turn.
    homes_.take_demands(node, group.stores);
    if (twin >= 0) homes_.take_demands(twin, group.stores);
    if (hand_over_reduction(group)) return;

    if (group.kind == GroupKind::matmul) {
      add_epilogue(group);
      add_factors(group);
    } else {
      for (const ValueId input : group.anchor->inputs) {
        group.operands.push_back(
            input == no_value ? std::nullopt
                              : std::optional(homes_.locate(input, operand_dtype(*group.anchor, input))));
      }
    }
    result_.groups.push_back(std::move(group));
  }

  void add_factors(Group& group) {
    const DType dtype = operand_dtype(*group.anchor);
    Operand left = homes_.locate_scaled(group.anchor->inputs[0], dtype);
    const std::vector<Scales> row_scales = take_steady_scales(left, -1);
    group.operands.emplace_back(std::move(left));
    for (const Node* product : {group.anchor, group.twin}) {
      if (product == nullptr) continue;
      Operand right = homes_.locate_scaled(product->inputs[1], dtype);
      ProductFinish finish{take_steady_scales(right, -2)};
      finish.scales.insert(finish.scales.begin(), row_scales.begin(), row_scales.end());
      if (const auto* grouped = std::get_if<GroupedMatmulOp>(&product->op)) {
        const Expr count =
            grouped->form == GroupedMatmulOp::Form::packed_rows ? right.shape[0] : group.shape[0];
        group.grouping = {grouped->form, homes_.locate(product->inputs[GroupedMatmulOp::offsets], DType::i32),
                          count};
        if (const ValueId bias = product->inputs[GroupedMatmulOp::bias]; bias != no_value)
          finish.bias = as_row_of_each_group(homes_.locate(bias, DType::f32));
      }
      group.operands.emplace_back(std::move(right));
      group.finishes.push_back(std::move(finish));
    }
  }

  static Operand as_row_of_each_group(Operand bias) {
    bias.shape.insert(bias.shape.end() - 1, 1);
    bias.strides.insert(bias.strides.end() - 1, 0);
    return bias;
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

  // A quantising kernel has registers for one more value: a step of the chain that it computes anyway.
  void take_store_on_the_way(Group& group, std::vector<Placement>& stores) const {
    const Chain chain = chain_of(problem_, results_of(group, {}));
    const auto found = std::find_if(stores.begin(), stores.end(), [&](const Placement& store) {
      return store.operand.shape == group.shape &&
             chain.nodes.contains(problem_.values[store.value].producer);
    });
    if (found == stores.end()) return;
    group.stores = {*found};
    stores.erase(found);
  }

  // These stores, and the values that these quantisations read.
  static std::vector<Placement> with_operands(std::vector<Placement> stores,
                                              const std::vector<Quantization>& quantizations) {
    for (const Quantization& one : quantizations) stores.push_back({one.value, one.data});
    return stores;
  }

  // These stores, and the values of the group's totals and quantisations.
  static std::vector<Placement> results_of(const Group& group, std::vector<Placement> stores) {
    for (const Total& total : group.totals) stores.push_back({total.value, total.destination});
    return with_operands(std::move(stores), group.quantizations);
  }

  // The anchor just before a product is its twin if the product's results need it, and it multiplies the same
  // left operand by an input of the same shape and layout. Returns -1 if there is none.
  int find_twin(int node, const std::vector<Placement>& results) {
    int before = node - 1;
    const auto needs_no_kernel = [&](const Node& between) {
      return is_dequantize(between) ? is_given(problem_, between.outputs[0])
                                    : kind_of(between) == GroupKind::pointwise;
    };
    while (before >= 0 && needs_no_kernel(problem_.nodes[before])) --before;
    if (before < 0 || totals_.contains(before)) return -1;
    const Node& product = problem_.nodes[node];
    const Node& twin = problem_.nodes[before];
    const bool is_grouped = std::holds_alternative<GroupedMatmulOp>(product.op);
    if (op_text(twin.op) != op_text(product.op) || twin.inputs[0] != product.inputs[0] ||
        (is_grouped && !shares_groups(twin, product)) ||
        !chain_of(problem_, results).leaves.contains(twin.outputs[0])) {
      return -1;
    }
    const ValueId first = product.inputs[1];
    const ValueId second = twin.inputs[1];
    return is_given(problem_, first) && is_given(problem_, second) &&
                   are_alike(homes_.locate_scaled(first, DType::f32),
                             homes_.locate_scaled(second, DType::f32))
               ? before
               : -1;
  }

  // A bias that is computed might need the twin's result.
  bool shares_groups(const Node& twin, const Node& product) const {
    const ValueId bias = product.inputs[GroupedMatmulOp::bias];
    return twin.inputs[GroupedMatmulOp::offsets] == product.inputs[GroupedMatmulOp::offsets] &&
           (bias == no_value || is_given(problem_, bias));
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

  // A result that other groups load, unrounded.
  static bool is_intermediate(const Placement& store, const std::vector<ValueId>& results) {
    return store.operand.location.tensor == Location::workspace && store.operand.dtype == DType::f32 &&
           std::count(results.begin(), results.end(), store.value) > 0;
  }

  void fuse_stores(Group& group, std::vector<Placement>& stores) const {
    const std::vector<ValueId> products = group.products();
    group.stores = take_if(stores, [&](const Placement& store) { return is_intermediate(store, products); });
    take_if(stores, [&](const Placement& store) {
      group.stores.push_back(store);
      const bool fits = store.operand.shape == group.shape &&
                        can_fuse(problem_, results_of(group, group.stores), std::ssize(products));
      if (!fits) group.stores.pop_back();
      return fits;
    });
  }

  void fuse_quantizations(Group& group, std::vector<Quantization>& quantizations) const {
    take_if(quantizations, [&](const Quantization& one) {
      group.quantizations.push_back(one);
      const bool fits = one.data.shape == group.shape &&
                        can_fuse(problem_, results_of(group, group.stores), std::ssize(group.products()));
      if (!fits) group.quantizations.pop_back();
      return fits;
    });
  }

  // The other anchors write each result once. One with several uses goes through the workspace in f32.
  void take_results(Group& group, std::vector<Placement>& stores,
                    const std::vector<Quantization>& quantizations) const {
    const std::vector<ValueId>& results = group.anchor->outputs;
    const std::vector<Placement> all = with_operands(stores, quantizations);
    group.stores = take_if(stores, [&](const Placement& store) {
      const auto uses = [&](const Placement& other) {
        return chain_of(problem_, {other}).leaves.contains(store.value);
      };
      const bool is_result = std::count(results.begin(), results.end(), store.value) > 0;
      return is_intermediate(store, results) || (is_result && store.operand.element_bytes() > 1 &&
                                                 std::count_if(all.begin(), all.end(), uses) == 1);
    });
  }

  void add_epilogue(Group& group) {
    Chain chain = chain_of(problem_, results_of(group, group.stores));
    for (const ValueId product : group.products()) chain.leaves.erase(product);
    for (const int node : chain.nodes) group.epilogue.push_back(&problem_.nodes[node]);
    for (const ValueId leaf : chain.leaves)
      group.loads.push_back({leaf, homes_.locate_scaled(leaf, homes_.exact_dtype(leaf))});
  }

  // Moves the items that satisfy `wanted` out of `items`, asking about each once and in order.
  template <class Item, class Predicate>
  static std::vector<Item> take_if(std::vector<Item>& items, Predicate wanted) {
    std::vector<Item> taken;
    std::vector<Item> left;
    for (Item& item : items) (wanted(item) ? taken : left).push_back(std::move(item));
    items = std::move(left);
    return taken;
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
