// Attention's score and mask functions: pointwise ops of the graph, over arguments that only attention gives.
#include "jit/graph/ops/scores.h"

#include <algorithm>
#include <set>

#include "jit/graph/ops/definition.h"

namespace kiln {

void check_reads_no_score(const Rules& rules, ValueId value) {
  if (value == no_value || rules.graph().values[value].score_use == ScoreUse::none) return;
  rules.refuse(
      "{} comes from score or score_index, so only built-in pointwise ops and attention's bias, mask and "
      "functions may read it",
      rules.describe(value));
}

ScoreUse score_use_of(const Rules& rules, const Op& op, const std::vector<ValueId>& inputs) {
  if (std::holds_alternative<ScoreOp>(op)) return ScoreUse::score;
  if (std::holds_alternative<ScoreIndexOp>(op)) return ScoreUse::indices;
  ScoreUse use = ScoreUse::none;
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    if (std::holds_alternative<PointwiseOp>(op) || std::holds_alternative<CastOp>(op)) {
      use = std::max(use, rules.graph().values[inputs[position]].score_use);
    } else if (attention_of(op) == nullptr || position < AttentionOp::bias) {
      check_reads_no_score(rules, inputs[position]);
    }
  }
  return use;
}

std::vector<int> score_nodes(const Dataflow& graph, List<ValueId> values) {
  std::set<int> nodes;
  for (std::vector<ValueId> pending(values.begin(), values.end()); !pending.empty();) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (id == no_value || graph.values[id].score_use == ScoreUse::none) continue;
    const std::vector<ValueId>& inputs = producer_of(graph, id)->inputs;
    if (nodes.insert(graph.values[id].producer).second)
      pending.insert(pending.end(), inputs.begin(), inputs.end());
  }
  return {nodes.begin(), nodes.end()};
}

std::vector<OpDefinition> score_ops() {
  const auto build_score = [](Graph& graph, const OpEntry& /*entry*/) { return std::vector{graph.score()}; };
  const auto build_index = [](Graph& graph, const OpEntry& entry) {
    return std::vector{graph.score_index(std::get<ScoreIndexOp>(entry.op).axis)};
  };
  return {{.name = "score", .prototype = ScoreOp{}, .operands = "no operands", .build = build_score},
          {.name = "score_index",
           .prototype = ScoreIndexOp{},
           .operands = "no operands",
           .attributes = {choice("axis", &ScoreIndexOp::axis, {"batch", "head", "query", "key", "diagonal"},
                                 Attribute::required)},
           .build = build_index}};
}

Value Graph::score() { return Rules(*def_, "score").add_node(ScoreOp{}, {}, {Shape()})[0]; }

Value Graph::score_index(ScoreIndex axis) {
  Rules rules(*def_, "score_index");
  if (axis < ScoreIndex::batch || axis > ScoreIndex::diagonal)
    rules.refuse("{} is not an index of a score", static_cast<int>(axis));
  return rules.add_node(ScoreIndexOp{axis}, {}, {Shape()}, true)[0];
}

}  // namespace kiln
