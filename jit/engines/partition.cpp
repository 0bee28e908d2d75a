// Splits a problem into groups, working back from the values that must reach memory.
#include "jit/engines/partition.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace kiln {
namespace {

// An epilogue is unrolled over all of a thread's accumulators. Past these, it compiles slowly and spills.
constexpr int most_fused_ops = 24;
constexpr int most_fused_tensors = 6;

GroupKind kind_of(const Node& node) {
  if (std::holds_alternative<MatmulOp>(node.op)) return GroupKind::matmul;
  if (std::holds_alternative<ReduceOp>(node.op)) return GroupKind::reduce;
  if (std::holds_alternative<AttentionOp>(node.op)) return GroupKind::attention;
  if (std::holds_alternative<MergeOp>(node.op)) return GroupKind::merge;
  return GroupKind::pointwise;
}

// The dtype in which an anchor reads an input that is computed.
DType operand_dtype(const Node& anchor) {
  if (const auto* matmul = std::get_if<MatmulOp>(&anchor.op)) return matmul->operand_dtype;
  if (const auto* attention = std::get_if<AttentionOp>(&anchor.op)) return attention->operand_dtype;
  return DType::f32;
}

// The pointwise ops behind some values, back to inputs and the results of anchors.
struct Chain {
  std::set<int> nodes;
  std::set<ValueId> leaves;
};

class Partitioner {
 public:
  explicit Partitioner(const Problem& problem) : problem_(problem), stages_(problem.nodes.size() + 1) {}

  Partition run() {
    for (int tensor = 0; tensor < std::ssize(problem_.tensors); ++tensor) {
      if (problem_.tensors[tensor].is_output) demand({problem_.tensors[tensor].value, operand_of(tensor)});
    }
    // A stage only asks for values of earlier stages, so its demands are complete when its turn comes.
    for (int node = std::ssize(problem_.nodes) - 1; node >= -1; --node) build_stage(node);
    std::reverse(result_.groups.begin(), result_.groups.end());
    protect_aliases();
    return std::move(result_);
  }

 private:
  Operand operand_of(int index) const {
    const TensorDef& tensor = problem_.tensors[index];
    return {{index, 0},     tensor.dtype, problem_.shape_of(index),
            tensor.strides, tensor.align, tensor.constant};
  }

  Chain chain_of(const std::vector<Placement>& results) const {
    Chain chain;
    std::vector<ValueId> pending;
    pending.reserve(results.size());
    for (const Placement& result : results) pending.push_back(result.value);
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      const int producer = problem_.values[value].producer;
      if (producer < 0 || kind_of(problem_.nodes[producer]) != GroupKind::pointwise) {
        chain.leaves.insert(value);
      } else if (chain.nodes.insert(producer).second) {
        pending.insert(pending.end(), problem_.nodes[producer].inputs.begin(),
                       problem_.nodes[producer].inputs.end());
      }
    }
    return chain;
  }

  // A value is stored in the stage of the last anchor that it depends on.
  void demand(const Placement& store) {
    int last = -1;
    for (const ValueId leaf : chain_of({store}).leaves) last = std::max(last, problem_.values[leaf].producer);
    stages_[last + 1].push_back(store);
  }

  // Where a later kernel finds a value.
  Operand locate(ValueId value, DType dtype) {
    if (problem_.values[value].input >= 0) return operand_of(problem_.values[value].input);
    auto found = intermediates_.find({value, dtype});
    if (found == intermediates_.end()) {
      const Operand operand = result_.workspace.allocate(dtype, problem_.values[value].shape);
      found = intermediates_.emplace(std::pair(value, dtype), operand).first;
      demand({value, operand});
    }
    return found->second;
  }

  // The anchor's group stores what it can, and pointwise groups after it store the rest.
  void build_stage(int node) {
    std::vector<Placement> rest = std::exchange(stages_[node + 1], {});
    if (rest.empty() && !totals_.contains(node)) return;
    const Node* anchor = node >= 0 ? &problem_.nodes[node] : nullptr;
    std::vector<Placement> own =
        anchor != nullptr ? take_own_stores(*anchor, rest) : std::vector<Placement>();

    while (!rest.empty()) {
      Group group{&problem_, GroupKind::pointwise};
      group.shape = rest.front().operand.shape;
      group.stores =
          take_if(rest, [&](const Placement& store) { return store.operand.shape == group.shape; });
      add_epilogue(group);
      result_.groups.push_back(std::move(group));
    }
    if (anchor == nullptr) return;

    Group group{&problem_, kind_of(*anchor), anchor};
    group.stores = std::move(own);
    group.stores.insert(group.stores.end(), stages_[node + 1].begin(), stages_[node + 1].end());
    group.totals = std::move(totals_[node]);
    if (hand_over_reduction(group)) return;
    if (group.kind == GroupKind::matmul) {
      group.shape = problem_.values[anchor->outputs[0]].shape;
      add_epilogue(group);
    }
    for (const ValueId input : anchor->inputs) {
      group.operands.push_back(input == no_value ? std::nullopt
                                                 : std::optional(locate(input, operand_dtype(*anchor))));
    }
    result_.groups.push_back(std::move(group));
  }

  // Attention takes the amax of its output as it stores it.
  bool hand_over_reduction(const Group& group) {
    const auto* reduction = std::get_if<ReduceOp>(&group.anchor->op);
    if (reduction == nullptr || reduction->kind != Reduction::amax) return false;
    const ValueId value = group.anchor->inputs[0];
    const auto& [shape, input, producer] = problem_.values[value];
    if (input >= 0 || reduction->axes.size() != shape.size()) return false;
    const Node& source = problem_.nodes[producer];
    if (kind_of(source) != GroupKind::attention || value != source.outputs[AttentionOp::o]) return false;
    totals_[producer].push_back({reduction->kind, value, group.stores.front().operand});
    return true;
  }

  std::vector<Placement> take_own_stores(const Node& anchor, std::vector<Placement>& stores) const {
    const auto is_intermediate = [&](const Placement& store) {
      return store.operand.location.tensor == Location::workspace && store.operand.dtype == DType::f32 &&
             std::count(anchor.outputs.begin(), anchor.outputs.end(), store.value) > 0;
    };
    if (kind_of(anchor) == GroupKind::matmul) {
      std::vector<Placement> fused = take_if(stores, is_intermediate);
      const auto fits = [&](const Placement& store) {
        fused.push_back(store);
        const Chain chain = chain_of(fused);
        if (store.operand.shape == problem_.values[anchor.outputs[0]].shape &&
            std::ssize(chain.nodes) <= most_fused_ops &&
            std::ssize(chain.leaves) - 1 + std::ssize(fused) <= most_fused_tensors) {
          return true;
        }
        fused.pop_back();
        return false;
      };
      take_if(stores, fits);
      return fused;
    }
    // The other anchors write each result once. One with several uses goes through the workspace in f32.
    const std::vector<Placement> all = stores;
    return take_if(stores, [&](const Placement& store) {
      const auto uses = [&](const Placement& other) {
        return chain_of({other}).leaves.contains(store.value);
      };
      const bool is_result = std::count(anchor.outputs.begin(), anchor.outputs.end(), store.value) > 0;
      return is_intermediate(store) || (is_result && store.operand.element_bytes() > 1 &&
                                        std::count_if(all.begin(), all.end(), uses) == 1);
    });
  }

  void add_epilogue(Group& group) {
    const Chain chain = chain_of(group.stores);
    for (const int node : chain.nodes) group.epilogue.push_back(&problem_.nodes[node]);
    for (const ValueId leaf : chain.leaves) {
      if (group.anchor == nullptr || leaf != group.anchor->outputs[0])
        group.loads.push_back({leaf, locate(leaf, DType::f32)});
    }
  }

  // An output that overwrites an input which a later group reads waits in the workspace until the end.
  void protect_aliases() {
    std::vector<Group>& groups = result_.groups;
    std::vector<Group> copies;
    for (auto group = groups.begin(); group != groups.end(); ++group) {
      for (Placement& store : group->stores) {
        const int tensor = store.operand.location.tensor;
        if (tensor == Location::workspace || problem_.tensors[tensor].alias < 0) continue;
        // Only an epilogue reads each element in the thread that writes it.
        const auto first_unsafe = group + (group->kind <= GroupKind::matmul ? 1 : 0);
        if (std::none_of(first_unsafe, groups.end(),
                         [&](const Group& later) { return reads(later, problem_.tensors[tensor].alias); })) {
          continue;
        }
        Group copy{&problem_, GroupKind::pointwise};
        copy.shape = store.operand.shape;
        copy.stores = {store};
        store.operand = result_.workspace.allocate(store.operand.dtype, store.operand.shape);
        copy.loads = {store};
        copies.push_back(std::move(copy));
      }
    }
    groups.insert(groups.end(), copies.begin(), copies.end());
  }

  static bool reads(const Group& group, int tensor) {
    return std::any_of(group.loads.begin(), group.loads.end(),
                       [&](const Placement& load) { return load.operand.location.tensor == tensor; }) ||
           std::any_of(group.operands.begin(), group.operands.end(),
                       [&](const auto& operand) { return operand && operand->location.tensor == tensor; });
  }

  // Moves the stores that satisfy `wanted` out of `stores`, asking about each once and in order.
  template <class Predicate>
  static std::vector<Placement> take_if(std::vector<Placement>& stores, Predicate wanted) {
    std::vector<Placement> taken;
    std::vector<Placement> left;
    for (Placement& store : stores) (wanted(store) ? taken : left).push_back(std::move(store));
    stores = std::move(left);
    return taken;
  }

  const Problem& problem_;
  std::vector<std::vector<Placement>> stages_;  // what to store after no anchor, after node 0, ...
  std::map<std::pair<ValueId, DType>, Operand> intermediates_;
  std::map<int, std::vector<Total>> totals_;  // by the node that folds them
  Partition result_;
};

}  // namespace

Partition partition(const Problem& problem) { return Partitioner(problem).run(); }

}  // namespace kiln
