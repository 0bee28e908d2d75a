// Turns attention's bias, score function and masks into the program that the reference interprets.
#include "jit/reference/score_program.h"

#include <algorithm>

#include "jit/graph/ops/scores.h"

namespace kiln::reference {
namespace {

static_assert(ScoreProgram::most_steps == max_score_ops);

Array over_scores(const Array& array) {
  Array result = with_batch(array, 4);
  for (int axis = 0; axis < result.rank; ++axis) {
    if (result.shape[axis] == 1) result.stride[axis] = 0;
  }
  return result;
}

}  // namespace

LoadedScoreProgram::LoadedScoreProgram(const Instance& instance, const Node& attention,
                                       const std::function<ScoreLeaf(ValueId)>& leaf_of) {
  const GraphDef& graph = instance.graph;
  const std::span roots = std::span(attention.inputs).subspan(AttentionOp::bias);
  is_empty_ = std::all_of(roots.begin(), roots.end(), [](ValueId root) { return root == no_value; });
  std::vector<int> nodes = score_nodes(graph, roots);
  const auto with_score = std::stable_partition(nodes.begin(), nodes.end(), [&](int node) {
    return graph.values[graph.nodes[node].outputs[0]].score_use != ScoreUse::score;
  });

  std::vector<ScoreLeaf> leaves;
  const auto operand_of = [&](ValueId value) -> ScoreOperand {
    if (value == no_value) return ScoreProgram::absent;
    const auto step = std::find(nodes.begin(), nodes.end(), graph.values[value].producer);
    if (step != nodes.end()) return static_cast<int>(step - nodes.begin());
    const ScoreLeaf leaf = leaf_of(value);
    leaves.push_back({over_scores(leaf.values), over_scores(leaf.integers)});
    return ~static_cast<int>(leaves.size() - 1);
  };
  std::vector<ScoreStep> steps;
  for (const int index : nodes) {
    const Node& node = graph.nodes[index];
    ScoreStep step{.count = static_cast<int>(node.inputs.size()),
                   .is_integer = graph.values[node.outputs[0]].is_integer,
                   .is_exact_in_f32 = always_reads_integers(node)};
    if (const auto* op = std::get_if<ScoreIndexOp>(&node.op)) {
      step.kind = ScoreStep::index;
      step.axis = static_cast<int>(op->axis);
    } else if (const auto* cast = std::get_if<CastOp>(&node.op)) {
      step.kind = ScoreStep::cast;
      step.format = format_of(cast->dtype);
    } else if (const auto* pointwise = std::get_if<PointwiseOp>(&node.op)) {
      step.kind = ScoreStep::pointwise;
      step.function = static_cast<Function>(pointwise->kind);
    }
    for (int i = 0; i < step.count; ++i) {
      step.operands[i] = operand_of(node.inputs[i]);
      step.reads_integer[i] = reads_integer(graph, node, i);
    }
    steps.push_back(step);
  }

  const auto root = [&](AttentionOp::Input input) { return operand_of(attention.inputs[input]); };
  program_ = {.step_count = static_cast<int>(steps.size()),
              .first_with_score = static_cast<int>(with_score - nodes.begin()),
              .bias = root(AttentionOp::bias),
              .score_function = root(AttentionOp::score_function),
              .masks = {root(AttentionOp::mask), root(AttentionOp::mask_function)}};
  steps_ = instance.processor.copy_of<ScoreStep>(steps);
  leaves_ = instance.processor.copy_of<ScoreLeaf>(leaves);
  program_.steps = reinterpret_cast<const ScoreStep*>(steps_.get());
  program_.leaves = reinterpret_cast<const ScoreLeaf*>(leaves_.get());
}

}  // namespace kiln::reference
