// Follows values back through pointwise ops.
#include "jit/fusion/chain.h"
#include "jit/fusion/views.h"

#include <algorithm>

namespace kiln {
namespace {

// An epilogue is unrolled over all of a thread's accumulators. Past these, it compiles slowly and spills.
constexpr int most_fused_ops = 24;
constexpr int most_fused_tensors = 6;

// A longer row is better shared out over the whole GPU.
constexpr std::int64_t longest_row = 1 << 18;
// A chain is recomputed from its leaves by each kernel that needs it. Storing a value after every so many
// reductions keeps the work linear in the size of the graph.
constexpr int most_chained_reductions = 16;

// Walks back from one value. Row reductions are followed if their operand has the shape `rows`.
void extend(Chain& chain, const Problem& problem, ValueId result, const Shape* rows) {
  const int stored_depth =
      (problem.values[result].reduction_depth - 1) / most_chained_reductions * most_chained_reductions;
  const auto is_inline = [&](const ValueDef& value) {
    if (value.producer < 0) return false;
    if (value.score_use != ScoreUse::none) return true;
    if (value.reduction_depth > 0 && value.reduction_depth <= stored_depth && !value.is_integer) return false;
    const Node& node = problem.nodes[value.producer];
    if (kind_of(node) == FusionKind::pointwise) return !is_dequantize(node) && !is_view(node);
    return rows != nullptr && is_row_reduction(problem, node) &&
           problem.values[node.inputs[0]].shape == *rows;
  };
  for (std::vector<ValueId> pending{result}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    const int producer = problem.values[value].producer;
    if (!is_inline(problem.values[value])) {
      chain.leaves.insert(value);
    } else if (chain.nodes.insert(producer).second) {
      const Node& node = problem.nodes[producer];
      chain.reduces_rows |= kind_of(node) == FusionKind::reduce;
      pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    }
  }
}

}  // namespace

bool is_row_reduction(const Problem& problem, const Node& node) {
  const auto* op = std::get_if<ReduceOp>(&node.op);
  if (op == nullptr || !op->keepdims) return false;
  const Shape& shape = problem.values[node.inputs[0]].shape;
  if (op->axes != std::vector{static_cast<int>(shape.size()) - 1}) return false;
  const std::int64_t length = shape.back().as_constant().value_or(1);
  return length >= 1 && length <= longest_row;
}

Shape chain_shape(const Problem& problem, ValueId value) {
  const Shape& shape = problem.values[value].shape;
  if (shape.empty() || shape.back() != 1) return shape;
  Chain chain;
  extend(chain, problem, value, nullptr);
  for (auto leaf = chain.leaves.rbegin(); leaf != chain.leaves.rend(); ++leaf) {
    const Node* node = producer_of(problem, *leaf);
    if (node != nullptr && is_row_reduction(problem, *node) && problem.values[*leaf].shape == shape)
      return problem.values[node->inputs[0]].shape;
  }
  return shape;
}

Chain chain_of(const Problem& problem, const std::vector<Placement>& results) {
  Chain chain;
  for (const Placement& result : results) {
    const Shape rows = chain_shape(problem, result.value);
    extend(chain, problem, result.value, &rows);
  }
  return chain;
}

Chain pointwise_chain(const Problem& problem, List<ValueId> values) {
  Chain chain;
  for (const ValueId value : values) {
    if (value != no_value) extend(chain, problem, value, nullptr);
  }
  return chain;
}

bool is_given(const Problem& problem, ValueId value) {
  const int producer = problem.values[value].producer;
  if (producer < 0) return true;
  const Node& node = problem.nodes[producer];
  if (is_strided_view(node.op)) return given_operand(problem, value).has_value();
  return is_dequantize(node) && is_given(problem, node.inputs[0]) && is_given(problem, node.inputs[1]);
}

int last_anchor(const Problem& problem, const Placement& result) {
  int last = -1;
  for (const ValueId leaf : chain_of(problem, {result}).leaves) {
    const Node* node = producer_of(problem, leaf);
    const auto is_in_memory = [&](ValueId input) { return given_operand(problem, input).has_value(); };
    // A concat of booleans and other integers reads a copy of the booleans.
    const bool indexes_inputs =
        node != nullptr && is_indexed_view(node->op) &&
        !(problem.values[leaf].is_integer && std::holds_alternative<ConcatOp>(node->op)) &&
        std::all_of(node->inputs.begin(), node->inputs.end(), is_in_memory);
    if (!is_given(problem, leaf) && !indexes_inputs) last = std::max(last, problem.values[leaf].producer);
  }
  return last;
}

FusionGroup copy_group(const Problem& problem, ValueId value, const Operand& from, const Operand& to) {
  return {.problem = &problem,
          .kind = FusionKind::pointwise,
          .shape = to.shape,
          .loads = {{value, from}},
          .stores = {{value, to}}};
}

bool can_fuse(const Problem& problem, const std::vector<Placement>& results, int gemms) {
  const Chain chain = chain_of(problem, results);
  return !chain.reduces_rows && std::ssize(chain.nodes) <= most_fused_ops &&
         std::ssize(chain.leaves) - gemms + std::ssize(results) <= most_fused_tensors;
}

}  // namespace kiln
