// Builds the functions of a ScoreCase.
#include "test/support/score_case.h"

#include "jit/support/format.h"

namespace kiln {
namespace {

Value mask_function(Graph& graph, ScoreCase::Mask kind, const ScoreCase::Extents& extents) {
  const Value key = graph.score_index(ScoreIndex::key), diagonal = graph.score_index(ScoreIndex::diagonal);
  const auto run_of = [&](Value index, int length) {
    return graph.pointwise("floor_div", {index, graph.constant(length)});
  };
  if (kind == ScoreCase::chunks) return graph.pointwise("eq", {run_of(key, 150), run_of(diagonal, 150)});
  if (kind == ScoreCase::documents) {
    // Random numbers, so a document's keys lie everywhere.
    return graph.pointwise("eq",
                           {graph.input("documents_q", DType::i32, {extents.batch, 1, extents.queries, 1}),
                            graph.input("documents_k", DType::i32, {extents.batch, 1, 1, extents.keys})});
  }
  if (kind == ScoreCase::prefix) {
    const Value length =
        graph.mul(graph.input("prefix", DType::i32, {extents.batch, 1, 1, 1}), graph.constant(70));
    return graph.pointwise("or",
                           {graph.pointwise("le", {key, diagonal}), graph.pointwise("lt", {key, length})});
  }
  const Value place = graph.add(graph.score_index(ScoreIndex::head), graph.score_index(ScoreIndex::batch));
  return graph.pointwise(
      "ne", {run_of(key, 130), graph.sub(place, run_of(graph.score_index(ScoreIndex::query), 140))});
}

// The sum of all ops that have a derivative, each of which changes it by about as much.
Value sum_of_every_op(Graph& graph, Value score) {
  const Value positive = graph.add(graph.mul(score, score), graph.constant(1));
  Value sum = graph.pointwise("div", {score, positive});
  const auto add = [&](const char* op, List<Value> operands) {
    sum = graph.sub(graph.pointwise(op, operands), sum);
  };
  for (const char* op : {"relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "abs", "neg", "sin", "cos",
                         "floor", "identity"})
    add(op, {score});
  for (const char* op : {"log", "sqrt", "rsqrt"}) add(op, {positive});
  for (const char* op : {"max", "min"})
    add(op, {score, graph.mul(positive, graph.constant(op[1] == 'a' ? 0.3 : -0.2))});
  add("exp", {graph.pointwise("neg", {positive})});
  return graph.cast(sum, DType::f32);
}

Value score_function(Graph& graph, ScoreCase::Function kind, int heads) {
  const Value score = graph.score();
  if (kind == ScoreCase::every_op) return sum_of_every_op(graph, score);
  const Value distance =
      graph.sub(graph.score_index(ScoreIndex::diagonal), graph.score_index(ScoreIndex::key));
  if (kind == ScoreCase::alibi) {
    const Value slope = graph.mul(graph.input("slopes", DType::f32, {heads, 1, 1}), graph.constant(0.05));
    return graph.sub(score, graph.mul(graph.pointwise("abs", {slope}), graph.pointwise("abs", {distance})));
  }
  const Value bent = graph.mul(graph.pointwise("sigmoid", {score}),
                               graph.pointwise("sin", {graph.mul(score, graph.constant(0.25))}));
  return graph.select(graph.pointwise("lt", {distance, graph.constant(3)}),
                      graph.mul(bent, graph.constant(4)), graph.silu(score));
}

}  // namespace

void ScoreCase::add_to(Graph& graph, AttentionOptions& options, const Extents& extents) const {
  const auto [batch, heads, queries, keys] = extents;
  if (used_queries) options.seqlens_q = graph.input("used_q", DType::i32, {batch});
  if (starts) options.kv_starts = graph.input("starts", DType::i32, {batch});
  if (bias == of_each_score) options.bias = graph.input("bias", DType::bf16, {batch, heads, queries, keys});
  if (bias == shared_by_batch) options.bias = graph.input("bias", DType::f32, {heads, queries, keys});
  if (bias == of_each_key) options.bias = graph.input("bias", DType::f16, {batch, 1, 1, keys});
  if (mask == matrix) options.mask = graph.input("mask", DType::boolean, {batch, 1, queries, keys});
  if (mask > matrix) options.mask_function = mask_function(graph, mask, extents);
  if (function != no_function) options.score_function = score_function(graph, function, heads);
  options.dropout = dropout;
  if (dropout > 0) options.seed = graph.input("seed", DType::i32, {2});
}

std::string ScoreCase::describe() const {
  const auto numbered = [](const char* name, int number) {
    return number == 0 ? "" : fmt::format(" {}{}", name, number);
  };
  return fmt::format("{}{}{}{}{}{}", used_queries ? " used_q" : "", starts ? " starts" : "",
                     numbered("bias", bias), numbered("mask_function", mask), numbered("function", function),
                     dropout > 0 ? " dropout" : "");
}

}  // namespace kiln
