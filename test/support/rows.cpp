// Graphs for the row engine.
#include "test/support/rows.h"

#include "jit/support/format.h"

namespace kiln::test {
namespace {

Graph graph_of_rows(std::string_view kind, std::int64_t rows, std::int64_t columns) {
  return Graph(fmt::format("{} of {}x{}", kind, rows, columns));
}

Value over_row(Graph& graph, Value x, Reduction kind) {
  return graph.reduce(x, kind, {-1}, /*keepdims=*/true);
}

Value inverse_rms(Graph& graph, Value x) {
  return graph.pointwise(
      "rsqrt", {graph.add(over_row(graph, graph.mul(x, x), Reduction::mean), graph.constant(1e-6))});
}

}  // namespace

Graph rms_norm_graph(std::int64_t rows, std::int64_t columns) {
  Graph graph = graph_of_rows("RMSNorm", rows, columns);
  const Value x = graph.input("x", DType::bf16, {"m", columns});
  const Value sum = graph.add(x, graph.input("residual", DType::bf16, {"m", columns}));
  graph.output("y",
               graph.mul(graph.mul(sum, inverse_rms(graph, sum)), graph.input("w", DType::bf16, {columns})),
               DType::bf16);
  graph.output("sum", sum, DType::bf16, {.alias = "residual"});
  graph.set_dims("m", {rows});
  return graph;
}

Graph softmax_graph(std::int64_t rows, Size columns) {
  const auto* fixed = std::get_if<std::int64_t>(&columns.value);
  Graph graph = graph_of_rows("softmax", rows, fixed != nullptr ? *fixed : 5000);
  const Value x = graph.input("x", DType::f16, {2, "m", columns});
  const Value e = graph.pointwise("exp", {graph.pointwise("sub", {x, over_row(graph, x, Reduction::max)})});
  graph.output("y", graph.div(e, over_row(graph, e, Reduction::sum)), DType::f32);
  graph.output("least", over_row(graph, x, Reduction::min), DType::f16, {.align = 2});
  graph.set_dims("m", {rows});
  if (fixed == nullptr) graph.set_dims(std::get<std::string>(columns.value), {5000});
  return graph;
}

Graph norm_backward_graph(std::int64_t rows, std::int64_t columns) {
  Graph graph = graph_of_rows("RMSNorm's gradient", rows, columns);
  const Value x = graph.input("x", DType::bf16, {"m", columns});
  const Value dy = graph.input("dy", DType::bf16, {"m", columns});
  const Value scale = inverse_rms(graph, x), unit = graph.mul(x, scale);
  const Value d_unit = graph.mul(dy, graph.input("w", DType::bf16, {columns}));
  const Value along = graph.mul(unit, over_row(graph, graph.mul(d_unit, unit), Reduction::mean));
  graph.output("dx", graph.mul(graph.pointwise("sub", {d_unit, along}), scale), DType::bf16);
  graph.output("dw", graph.reduce(graph.mul(dy, unit), Reduction::sum, {0}), DType::f32);
  graph.output("db", graph.reduce(dy, Reduction::sum, {0}, /*keepdims=*/true), DType::f32);
  graph.set_dims("m", {rows});
  return graph;
}

Graph cross_entropy_graph(std::int64_t rows, std::int64_t columns) {
  Graph graph = graph_of_rows("cross-entropy", rows, columns);
  const Value x = graph.input("x", DType::bf16, {"m", columns});
  const Value index = graph.iota({columns}, 0);
  const Value is_target =
      graph.pointwise("eq", {index, graph.pointwise("abs", {graph.input("target", DType::i32, {"m", 1})})});
  const Value top = over_row(graph, x, Reduction::max);
  const Value shifted = graph.pointwise("sub", {x, top});
  const Value total = over_row(graph, graph.pointwise("exp", {shifted}), Reduction::sum);
  const Value picked = over_row(graph, graph.select(is_target, shifted, graph.constant(0)), Reduction::sum);
  graph.output("loss", graph.pointwise("sub", {graph.pointwise("log", {total}), picked}), DType::f32);
  graph.output("is_target", is_target, DType::boolean);
  graph.set_dims("m", {rows});
  return graph;
}

Graph quantized_norm_graph(std::int64_t rows, std::int64_t columns, std::int64_t block, DType scale_dtype) {
  Graph graph = graph_of_rows(fmt::format("RMSNorm in blocks of {}", block), rows, columns);
  const Value x = graph.input("x", DType::bf16, {"m", columns});
  const auto [data, scales] =
      graph.quantize(graph.mul(x, inverse_rms(graph, x)), {1, block}, DType::e4m3, scale_dtype);
  graph.output("y", data, DType::e4m3);
  graph.output("scales", scales, scale_dtype);
  graph.set_dims("m", {rows});
  return graph;
}

std::vector<Graph> varied_row_graphs() {
  return {rms_norm_graph(37, 1),
          rms_norm_graph(37, 72),
          rms_norm_graph(5, 4096),
          rms_norm_graph(3, 1001),
          softmax_graph(3, 40000),
          softmax_graph(2, "n"),
          norm_backward_graph(150, 128),
          norm_backward_graph(41, 2880),
          cross_entropy_graph(9, 20002),
          quantized_norm_graph(9, 1064, 128, DType::f32),
          quantized_norm_graph(9, 96, 32, DType::e8m0),
          quantized_norm_graph(9, 2000, 0, DType::f32)};
}

}  // namespace kiln::test
