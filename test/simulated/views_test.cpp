// Graphs with views, against the reference.
#include "test/support/views.h"

#include <doctest/doctest.h>

#include "test/simulated/cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {

namespace {

// A GEMM's epilogue and a quantisation read a concat and a gather.
Graph views_in_an_epilogue(bool is_column_major) {
  Graph graph("views in an epilogue");
  const Value gemm =
      graph.matmul(graph.input("x", DType::bf16, {72, 64}), graph.input("w", DType::bf16, {64, 96}));
  const Value residual = graph.concat(
      {graph.input("left", DType::bf16, {72, 40}), graph.input("right", DType::f32, {72, 56})}, 1);
  const Value bias =
      graph.gather(graph.input("biases", DType::bf16, {5, 96}), graph.input("kinds", DType::i32, {72}), 0);
  const Value y = graph.add(graph.add(gemm, residual), bias);
  graph.output("y", is_column_major ? graph.transpose(y, {1, 0}) : y, DType::bf16);
  const Quantized narrow = graph.quantize(graph.add(residual, bias), {1, 32}, DType::e4m3, DType::e8m0);
  graph.output("data", narrow.data, DType::e4m3);
  graph.output("scales", narrow.scales, DType::e8m0);
  return graph;
}

// Keys that are joined along a symbolic axis, and a bias that is gathered.
Graph views_into_attention() {
  Graph graph("views into attention");
  const auto heads = [&](const char* name, const Size& tokens) {
    return graph.input(name, DType::bf16, {2, tokens, 2, 32});
  };
  const Value q = graph.transpose(graph.input("q", DType::bf16, {2, 2, 9, 32}), {0, 2, 1, 3});
  const Value keys = graph.concat({heads("past", "p"), heads("fresh", 9)}, 1);
  const Value bias =
      graph.gather(graph.input("table", DType::f32, {16}), graph.input("entries", DType::i32, {9, 1}), 0);
  graph.output("o", graph.transpose(graph.sdpa(q, keys, keys, {.bias = bias}).o, {0, 2, 1, 3}), DType::bf16);
  graph.set_dims("p", {70});
  return graph;
}

// Scatters of an input, of a GEMM's result at computed places, of a row kernel's, and along the last axis.
Graph scatters() {
  Graph graph("scatters");
  const Value places = graph.input("places", DType::i32, {5}, {}, {.align = 4});
  const Value fresh = graph.input("fresh", DType::bf16, {5, 64});
  const Value gemm = graph.matmul(fresh, graph.input("w", DType::bf16, {64, 24}));
  const auto scatter = [&](const std::string& name, DType dtype, List<Size> shape, Value indices,
                           Value updates, int axis) {
    const Value data = graph.input(name, dtype, shape);
    return [=, &graph] {
      graph.output("new_" + name, graph.scatter(data, indices, updates, axis), dtype, {.alias = name});
    };
  };
  const Value centred = graph.sub(fresh, graph.reduce(fresh, Reduction::max, {-1}, true));
  const Value rounded =
      graph.pointwise("floor", {graph.mul(graph.transpose(fresh, {1, 0}), graph.constant(4))});
  for (const auto& add_output :
       {scatter("a", DType::bf16, {40, 64}, places, fresh, 0),
        scatter("b", DType::f32, {40, 24}, graph.sub(places, graph.constant(9)), gemm, 0),
        scatter("c", DType::bf16, {40, 64}, places, centred, 0),
        scatter("d", DType::i32, {64, 40}, places, rounded, 1)})
    add_output();
  return graph;
}

// An output of one kernel that the next one also reads, on its way to a sum of columns.
Graph output_read_by_a_column_sum() {
  Graph graph("an output that a column sum reads");
  const Value x = graph.input("x", DType::f32, {40, 64});
  const Value sums = graph.reduce(x, Reduction::sum, {0});
  const Value centred = graph.sub(x, sums);
  const Value scaled = graph.mul(centred, graph.reduce(centred, Reduction::max, {1}, true));
  graph.output("sums", sums, DType::f32);
  graph.output("totals", graph.reduce(scaled, Reduction::sum, {0}), DType::f32);
  return graph;
}

}  // namespace

TEST_CASE("a result that is an output also reaches a later sum of columns" * needs_gpu()) {
  check_on_gpu(std::vector<KernelCase>{{output_read_by_a_column_sum()}});
}

TEST_CASE("graphs with views are right" * needs_gpu()) {
  const unsigned draws = number_in("KILN_SWEEP_DRAWS", present_gpu().has(Feature::wgmma) ? 24 : 0);
  std::vector<KernelCase> cases{{attention_layer_graph()},
                                {views_in_an_epilogue(false)},
                                {views_in_an_epilogue(true)},
                                {views_into_attention()},
                                {scatters()},
                                {joined_weights_graph(3)},
                                {joined_weights_graph(150)},
                                {joined_weights_graph(40), "mma_gemm"}};
  if (present_gpu().has(Feature::wgmma))
    cases.push_back({joined_weights_graph(150), "hopper_gemm[m=128,n=64,cluster_m=2,cluster_n=2]"});
  for (unsigned seed = 0; seed < draws; ++seed) cases.push_back({random_view_graph(seed)});
  check_on_gpu(cases);
}

}  // namespace kiln::test
