// How graphs are split into kernels.
#include "jit/fusion/partition.h"

#include <doctest/doctest.h>

#include <array>

#include "jit/support/format.h"
#include "test/support/attention_case.h"
#include "test/support/kernel_cases.h"

namespace kiln::test {
namespace {

// Each group as kind(ops): where it loads from > where it stores. T is a caller's tensor and W the workspace.
std::string outline(const Graph& graph) {
  const Problem problem = problem_of(graph);
  const auto places = [](const std::vector<Placement>& placements) {
    std::string letters = join(
        placements, "", [](const Placement& one) { return one.operand.location.tensor < 0 ? "W" : "T"; });
    std::sort(letters.begin(), letters.end());
    return letters;
  };
  return join(partition(problem).groups, " ", [&](const FusionGroup& group) {
    constexpr std::array kinds{"pointwise", "matmul", "reduce", "attention", "backward", "merge", "quantize"};
    return fmt::format("{}({}):{}>{}", kinds.at(static_cast<std::size_t>(group.kind)), group.epilogue.size(),
                       places(group.loads), places(group.stores));
  });
}

struct Layer {
  Graph graph;
  Value x = graph.input("x", DType::bf16, {"m", 64});
  Value w = graph.input("w", DType::bf16, {64, 64});
};

}  // namespace

TEST_CASE_FIXTURE(Layer, "quantised data keeps its dtype beside the other FP8") {
  const Value right = graph.quantize(w, {0, 1}, DType::e5m2, DType::f32).data;
  graph.output("y", graph.matmul(graph.cast(x, DType::e4m3), right), DType::f32);
  const Problem problem = problem_of(graph);
  const FusionGroup gemm = partition(problem).groups.back();
  CHECK(gemm.operands[0].value().dtype == DType::e4m3);
  CHECK(gemm.operands[1].value().dtype == DType::e5m2);
}

TEST_CASE_FIXTURE(Layer, "the half of a quantisation that nothing reads goes to the workspace") {
  graph.output("data", graph.quantize(x, {1, 32}, DType::e4m3, DType::f32).data, DType::e4m3);
  graph.output("scales", graph.quantize(x, {1, 16}, DType::e5m2, DType::f32).scales, DType::f32);
  const Problem problem = problem_of(graph);
  const std::vector<Quantization> both = partition(problem).groups.at(0).quantizations;
  REQUIRE(both.size() == 2);
  for (const Quantization& one : both) {
    const bool keeps_data = one.data.dtype == DType::e4m3;
    CHECK((one.data.location.tensor == Location::workspace) == !keeps_data);
    CHECK((one.scales.operand.location.tensor == Location::workspace) == keeps_data);
  }
}

TEST_CASE_FIXTURE(Layer, "a GEMM takes its epilogue, with what that computes from other inputs") {
  const Value bias = graph.mul(graph.input("bias", DType::f32, {64}), graph.constant(2));
  const Value sum = graph.add(graph.matmul(x, w), bias);
  graph.output("before", sum, DType::f32);
  graph.output("after", graph.relu(sum), DType::bf16);
  CHECK(outline(graph) == "matmul(4):T>TT");
}

TEST_CASE_FIXTURE(Layer, "a computed operand passes through the workspace in the GEMM's dtype") {
  graph.output("y", graph.matmul(graph.relu(graph.matmul(graph.silu(x), w)), w), DType::bf16);
  CHECK(outline(graph) == "pointwise(1):T>W matmul(1):>W matmul(0):>T");
  const Problem problem = problem_of(graph);
  CHECK(partition(problem).workspace.bytes().evaluate(std::array<std::int64_t, 1>{10}) == 2 * 10 * 64 * 2);
}

TEST_CASE_FIXTURE(Layer, "two GEMMs of one operand share a kernel if their other operands are alike") {
  const Value gate = graph.silu(graph.matmul(x, w));
  SUBCASE("alike, with an output of one alone, and a total") {
    const Value y = graph.mul(gate, graph.matmul(x, graph.input("u", DType::bf16, {64, 64}, {128, 1})));
    graph.output("y", y, DType::bf16);
    graph.output("gate", gate, DType::bf16);
    graph.output("top", graph.reduce(y, Reduction::amax), DType::f32);
    CHECK(outline(graph) == "matmul(2):>TT");
  }
  SUBCASE("one transposed") {
    graph.output("y", graph.mul(gate, graph.matmul(x, graph.input("u", DType::bf16, {64, 64}, {1, 64}))),
                 DType::bf16);
    CHECK(outline(graph) == "matmul(0):>W matmul(2):W>T");
  }
}

TEST_CASE_FIXTURE(Layer, "a GEMM folds a reduction over all of its result, but not over an axis") {
  const Value y = graph.relu(graph.matmul(x, w));
  graph.output("all", graph.reduce(y, Reduction::sum), DType::f32);
  CHECK(outline(graph) == "matmul(1):>");
  graph.output("rows", graph.reduce(y, Reduction::sum, {1}), DType::f32);
  CHECK(outline(graph) == "matmul(1):>W reduce(0):>T");
}

TEST_CASE_FIXTURE(Layer, "ops that widen the result, or too many of them, get a kernel of their own") {
  Value y = graph.matmul(x, w);
  SUBCASE("wider") {
    graph.output("y", graph.add(y, graph.input("many", DType::f32, {3, 1, 1})), DType::f32);
    CHECK(outline(graph) == "matmul(0):>W pointwise(1):TW>T");
  }
  SUBCASE("long") {
    for (int i = 0; i < 25; ++i) y = graph.silu(y);
    graph.output("y", y, DType::f32);
    CHECK(outline(graph) == "matmul(0):>W pointwise(25):W>T");
  }
}

TEST_CASE_FIXTURE(Layer, "an input is overwritten only after its last reader") {
  const Value c = graph.input("c", DType::f32, {"m", 64});
  const Value sum = graph.add(graph.matmul(x, w), c);
  SUBCASE("by the group that reads it") {
    graph.output("y", sum, DType::f32, {.alias = "c"});
    CHECK(outline(graph) == "matmul(1):T>T");
  }
  SUBCASE("by an earlier group") {
    graph.output("early", graph.relu(c), DType::f32, {.alias = "c"});
    graph.output("y", sum, DType::f32);
    CHECK(outline(graph) == "pointwise(1):T>W matmul(1):T>T pointwise(0):W>T");
  }
}

TEST_CASE_FIXTURE(Layer, "a total that overwrites an input waits for that input's last reader too") {
  const Value old_top = graph.input("old_top", DType::f32, {});
  const Value y = graph.matmul(x, w);
  graph.output("top", graph.reduce(y, Reduction::amax), DType::f32, {.alias = "old_top"});
  graph.output("z", graph.mul(graph.matmul(graph.relu(y), w), graph.relu(old_top)), DType::bf16);
  CHECK(outline(graph) == "matmul(1):>W matmul(2):T>T pointwise(0):W>T");
}

TEST_CASE("attention takes the amax of its output itself") {
  CHECK(outline(AttentionCase{.result = DType::f16, .amax = false, .o_amax = true}.graph()) ==
        "attention(0):>TT");
}

}  // namespace kiln::test
