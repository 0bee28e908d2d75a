// Views fold into the kernels around them.
#include "test/support/views.h"

#include <doctest/doctest.h>

#include "jit/fusion/partition.h"
#include "test/support/kernel_cases.h"
#include "test/support/rejection.h"

namespace kiln::test {
namespace {

std::vector<FusionKind> kernels_of(const Graph& graph) {
  const Problem problem = problem_of(graph);
  std::vector<FusionKind> kinds;
  for (const FusionGroup& group : partition(problem).groups) kinds.push_back(group.kind);
  return kinds;
}

constexpr FusionKind gemm = FusionKind::matmul, map = FusionKind::pointwise;

TEST_CASE("no view of an attention layer costs a launch") {
  CHECK(kernels_of(attention_layer_graph()) == std::vector{map, gemm, map, FusionKind::attention, gemm});
}

TEST_CASE("halves of one weight are a dual GEMM, which writes through a transpose") {
  Graph graph;
  const Value x = graph.input("x", DType::bf16, {"m", 64});
  const Value w = graph.transpose(graph.input("gate_up", DType::bf16, {256, 64}), {1, 0});
  const Value gate = graph.silu(graph.matmul(x, graph.slice(w, 1, 0, 128)));
  graph.output("y", graph.transpose(graph.mul(gate, graph.matmul(x, graph.slice(w, 1, 128, 256))), {1, 0}),
               DType::bf16);
  CHECK(kernels_of(graph) == std::vector{gemm});
}

TEST_CASE("Hopper's GEMM reads a concat of weights in place, and another GPU's copies it") {
  CHECK(emit_for(joined_weights_graph(8), "").variant.steps.size() == 1);
  CHECK(emit_for(joined_weights_graph(8), "", "a100").variant.steps.size() == 2);
  check_rejects(ErrorCode::unsupported, "would span two parts",
                [] { emit_for(joined_weights_graph(8), "hopper_gemm[n=128]"); });
}

TEST_CASE("scatters of inputs share a launch, and work only in place") {
  const auto make = [](bool is_in_place, bool is_read) {
    Graph graph;
    const Value places = graph.input("places", DType::i32, {"s"}),
                fresh = graph.input("fresh", DType::bf16, {"s", 8});
    const Value keys = graph.input("keys", DType::bf16, {"t", 8}),
                values = graph.input("values", DType::bf16, {"t", 8});
    graph.output("new_keys", graph.scatter(keys, places, fresh, 0), DType::bf16, {.alias = "keys"});
    graph.output("new_values", graph.scatter(values, places, fresh, 0), DType::bf16,
                 {.alias = is_in_place ? "values" : ""});
    if (is_read) graph.output("old", graph.relu(values), DType::bf16);
    return graph;
  };
  CHECK(kernels_of(Graph::from_json(make(true, false).to_json())) == std::vector{map});
  check_rejects(ErrorCode::invalid_graph, "whose alias is \"values\"",
                [&] { kernels_of(make(false, false)); });
  check_rejects(ErrorCode::invalid_graph, "may read either", [&] { kernels_of(make(true, true)); });
}

TEST_CASE("axes join in place only where their strides are declared to allow it") {
  for (const Size& pitch : {Size(32), Size(40), Size("pitch")}) {
    Graph graph;
    const Value x = graph.input("x", DType::bf16, {"m", 2, 32}, {128, pitch, 1});
    graph.output("y", graph.matmul(graph.reshape(x, {"m", 64}), graph.input("w", DType::bf16, {64, 8})),
                 DType::f32);
    CHECK(kernels_of(graph) == (pitch.value == Size(32).value ? std::vector{gemm} : std::vector{map, gemm}));
  }
}

TEST_CASE("a slice keeps the alignment that its start allows") {
  for (const auto& [start, align] : {std::pair(0, 16), {8, 16}, {4, 8}, {3, 2}}) {
    Graph graph;
    graph.output("y", graph.relu(graph.slice(graph.input("x", DType::bf16, {"m", 64}), 1, start, 40)),
                 DType::f32);
    const Problem problem = problem_of(graph);
    const Operand load = partition(problem).groups.at(0).loads.at(0).operand;
    CHECK(load.align == align);
    CHECK(load.location.byte_offset == 2 * start);
  }
}

TEST_CASE("a graph with views survives its file") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const Graph graph = seed == 0 ? attention_layer_graph() : random_view_graph(seed);
    REQUIRE(problem_of(Graph::from_json(graph.to_json())).text() == problem_of(graph).text());
  }
}

TEST_CASE("a view that does not fit is refused with the op and the rule") {
  Graph graph;
  const Value x = graph.input("x", DType::bf16, {"m", 12}), other = graph.input("other", DType::bf16, {3, 5});
  const auto refuses = [](const char* words, const auto& build) {
    check_rejects(ErrorCode::invalid_graph, words, build);
  };
  refuses("reshape: \"x\" [m, 12] has m * 12 elements, but the shape [m, 10] has m * 10", [&] {
    graph.reshape(x, {"m", 10});
  });
  refuses("which is no multiple of 5", [&] { graph.reshape(x, {-1, 5}); });
  refuses("only one extent can be -1", [&] { graph.reshape(x, {-1, -1}); });
  refuses("transpose: axis 1 is listed twice", [&] { graph.transpose(x, {1, -1}); });
  refuses("has 2 axes, but 1 are listed", [&] { graph.transpose(x, {0}); });
  refuses("slice: axis 0 of \"x\" [m, 12] must have a fixed extent", [&] { graph.slice(x, 0, 0, 1); });
  refuses("the step is 0", [&] { graph.slice(x, 1, 0, 4, 0); });
  refuses("may differ only along axis 0", [&] { graph.concat({x, other}, 0); });
  refuses("gather: the indices, a computed [3, 5], are not integers",
          [&] { graph.gather(x, graph.relu(other), 0); });
  refuses("must have the shape [3, 12]", [&] { graph.scatter(x, graph.iota({3}, 0), other, 0); });
  refuses("must be an input", [&] { graph.scatter(graph.relu(other), graph.iota({3}, 0), other, 0); });
  refuses("too long a formula", [&] {
    for (Value doubled = x;;) doubled = graph.concat({doubled, doubled}, 0);
  });
}

}  // namespace
}  // namespace kiln::test
