// Renders attention's bias, score function and masks, and emits the launch that finds the blocks they hide.
#include "jit/engines/attention/functions.h"

#include <algorithm>

#include "jit/codegen/expressions.h"
#include "jit/graph/ops/scores.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

ValueId function_of(const Attention& attention, AttentionOp::Input which) {
  return attention.fusion.anchor->inputs[which];
}

bool mask_reads_head(const Attention& attention) {
  const Problem& problem = *attention.fusion.problem;
  const std::vector masks{function_of(attention, AttentionOp::mask),
                          function_of(attention, AttentionOp::mask_function)};
  const auto has_heads = [&](ValueId mask) {
    return mask != no_value && problem.values[mask].shape.size() >= 3 &&
           problem.values[mask].shape.end()[-3] != 1;
  };
  const std::vector<int> nodes = score_nodes(problem, masks);
  return std::any_of(masks.begin(), masks.end(), has_heads) ||
         std::any_of(nodes.begin(), nodes.end(), [&](int node) {
           const auto* index = std::get_if<ScoreIndexOp>(&problem.nodes[node].op);
           return index != nullptr && index->axis == ScoreIndex::head;
         });
}

std::string render_evaluate(KernelBuilder& kernel, const Attention& attention, bool stages_bias) {
  const FusionGroup& fusion = attention.fusion;
  const Frame frame{{{-4}, {-3}}, {-2}, {-1}};
  Expressions names(*fusion.problem, frame, "at.column", fusion.epilogue, {});
  for (int index = 0; const Placement& load : fusion.loads) {
    const std::string view = render_view(kernel, fmt::format("function_input{}", index++), load.operand,
                                         frame, "params.queries", "params.keys");
    if (stages_bias && &load.operand == attention.stageable_bias()) {
      kernel.type("Bias", dtype_name(load.operand.dtype));
      kernel.member(
          fmt::format("static auto bias(const Params& params, const ScoreAt& at) {{ return {}; }}", view));
    }
    names.bind_load(load, view,
                    [](const std::string& source) { return source + ".load<1>(at.row, at.column)[0]"; });
  }

  std::string body;
  const auto render_those = [&](bool with_score) {
    for (const Node* node : fusion.epilogue) {
      const ValueId value = node->outputs[0];
      if ((fusion.problem->values[value].score_use == ScoreUse::score) != with_score) continue;
      if (!std::holds_alternative<ScoreOp>(node->op)) {
        body += names.render(*node, "  ");
        continue;
      }
      names.bind(value, "score");
      names.differentiate_by(value);
    }
  };
  render_those(false);
  if (attention.has(AttentionOp::bias) && !stages_bias)
    body += fmt::format("  score += {};\n", names.in_f32(function_of(attention, AttentionOp::bias)));
  render_those(true);

  const ValueId logit = function_of(attention, AttentionOp::score_function);
  const auto keeps = [&](AttentionOp::Input mask) {
    return attention.has(mask) ? names.in_f32(function_of(attention, mask)) : "1";
  };
  return fmt::format(
      "static ScoreResult evaluate(const Params& params, const ScoreAt& at, float score) {{\n{}  return "
      "{{{}, {}, "
      "ops::logical_and({}, {})}};\n}}",
      body, logit == no_value ? "score" : names.in_f32(logit), logit == no_value ? "1" : names.slope(logit),
      keeps(AttentionOp::mask), keeps(AttentionOp::mask_function));
}

}  // namespace

std::optional<Location> add_mask_spans_step(PlanBuilder& plan, const Attention& attention,
                                            bool keys_are_rows) {
  if (!attention.has_mask_function()) return std::nullopt;
  const int heads = mask_reads_head(attention) ? attention.heads : 1;
  const Expr batch_heads = attention.batch_heads(attention.heads / heads);
  const Expr& tokens = keys_are_rows ? attention.keys : attention.queries;
  Location spans = plan.workspace.allocate(DType::i32, {batch_heads * tokens, 4}).location;

  const int rows = keys_are_rows ? 32 : 1;
  const Expr tiles = attention.tiles(tokens, rows);
  auto kernel = KernelBuilder::single_pass("attention/mask_spans.cuh", "MaskSpans", batch_heads * tiles,
                                           keys_are_rows ? 512 : 128);
  kernel.shape.shared_bytes = 16 * rows;
  kernel.flag("keys_are_rows", keys_are_rows);
  kernel.constant("rows", rows);
  kernel.size("tiles", tiles);
  kernel.size("mask_heads", heads);
  declare_sequences(kernel, attention);
  declare_window(kernel, attention);
  declare_functions(kernel, attention, spans);
  plan.limit("the number of rows of a mask", kernel.shape.grid[0]);
  plan.add_step(kernel);
  return spans;
}

void declare_functions(KernelBuilder& kernel, const Attention& attention,
                       const std::optional<Location>& mask_spans, bool stages_bias) {
  kernel.flag("stages_bias", stages_bias);
  kernel.flag("has_score_function", attention.has_score_function());
  kernel.flag("has_mask_function", attention.has_mask_function());
  if (mask_spans) {
    kernel.address("mask_spans", DType::i32, *mask_spans);
    kernel.flag("mask_reads_head", mask_reads_head(attention));
  }
  if (attention.has_score_function() || attention.has_mask_function())
    kernel.member(render_evaluate(kernel, attention, stages_bias));
}

}  // namespace kiln
