// What the row engine fuses, and how long chains of reductions are cut.
#include <doctest/doctest.h>

#include "jit/fusion/partition.h"
#include "test/support/kernel_cases.h"
#include "test/support/rows.h"

namespace kiln::test {

TEST_CASE("a chain over rows is one launch with no workspace") {
  for (const int columns : {1, 100, 4096, 128256, 262144}) {
    for (const Graph& graph :
         {rms_norm_graph(8192, columns), softmax_graph(8192, columns), cross_entropy_graph(8192, columns),
          quantized_norm_graph(8192, columns * 8 > 262144 ? columns : columns * 8, 128, DType::f32)}) {
      CAPTURE(graph.name());
      const Variant variant = emit_for(graph, "").variant;
      CHECK(variant.name.starts_with("row["));
      CHECK(variant.steps.size() == 1);
      CHECK(variant.workspace_bytes == 0);
    }
  }
}

TEST_CASE("a norm's gradient sums its columns in the same kernel, and one more launch ends both sums") {
  CHECK(emit_for(norm_backward_graph(8192, 4096), "").variant.steps.size() == 2);
}

TEST_CASE("the row kernels of common sizes do not spill") {
  std::vector<KernelCase> cases{
      {rms_norm_graph(8192, 4096)}, {rms_norm_graph(8192, 16384)}, {softmax_graph(8192, 128256)}};
  for (const int columns : {128, 1024, 5120, 8192, 12288, 16384})
    cases.push_back({norm_backward_graph(8192, columns)});
  check_compiles(cases);
}

TEST_CASE("the kernels of a long chain of reductions hold a bounded number of ops each") {
  for (const bool keepdims : {false, true}) {
    Graph graph;
    Value x = graph.input("x", DType::f32, {64});
    for (int i = 0; i < 512; ++i) x = graph.div(x, graph.reduce(x, Reduction::sum, {}, keepdims));
    graph.output("y", x, DType::f32);
    const Problem problem = problem_of(graph);
    std::size_t ops = 0;
    for (const FusionGroup& fusion : partition(problem).groups)
      ops += fusion.epilogue.size() + fusion.loads.size();
    CHECK(ops < 20 * problem.nodes.size());
  }
}

}  // namespace kiln::test
