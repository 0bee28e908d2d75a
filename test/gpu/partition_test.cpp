// Graphs that take several kernels, against the reference.
#include <doctest/doctest.h>

#include "jit/graph/ops.h"
#include "jit/support/format.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {

TEST_SUITE("partitioned graphs" * needs_gpu()) {
  TEST_CASE("every pointwise op is right") {
    std::vector<KernelCase> cases;
    for (int kind = 0; kind <= static_cast<int>(PointwiseKind::identity); ++kind) {
      const PointwiseTraits& op = traits_of(static_cast<PointwiseKind>(kind));
      Graph graph{std::string(op.name)};
      const bool is_integer = op.integers == IntegerRule::only;
      const Value x = graph.input("x", is_integer ? DType::i32 : DType::f32, {3, 50, 72});
      std::vector<Value> operands{graph.mul(x, graph.constant(3))};
      if (op.operands > 1)
        operands.push_back(graph.input("y", is_integer ? DType::i32 : DType::f16, {50, 1}));
      if (op.operands > 2) operands.push_back(x);
      graph.output("z", graph.pointwise(op.name, operands), DType::f32);
      cases.push_back({graph});
    }
    check_on_gpu(cases);
  }

  TEST_CASE("every dtype converts to every other, in any layout") {
    std::vector<KernelCase> cases;
    for (const DType from : {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2, DType::i32}) {
      for (const DType to : {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
        Graph graph(fmt::format("{} to {}", dtype_name(from), dtype_name(to)));
        const int columns = cases.size() % 2 == 0 ? 48 : 37;
        const Value x = graph.input("x", from, {32, columns});
        graph.output("y", x, to);
        graph.output("transposed", graph.cast(x, to), DType::f32, {.stride = {1, 32}});
        cases.push_back({graph});
      }
    }
    check_on_gpu(cases);
  }

  TEST_CASE("reductions are right over any axes") {
    std::vector<KernelCase> cases;
    for (const Reduction kind :
         {Reduction::sum, Reduction::max, Reduction::amax, Reduction::min, Reduction::mean}) {
      for (const std::vector<int>& axes : {std::vector<int>{}, {0}, {1}, {2}, {0, 2}, {0, 1}}) {
        Graph graph(fmt::format("reduction {} over [{}]", static_cast<int>(kind), join(axes)));
        graph.output("y", graph.reduce(graph.input("x", DType::bf16, {7, 900, 130}), kind, axes), DType::f32);
        cases.push_back({graph});
      }
    }
    check_on_gpu(cases);
  }

  TEST_CASE("values pass between kernels through the workspace") {
    check_on_gpu({{Graph::from_json(R"({"name": "two layers", "dims": {"m": [77]},
    "inputs": {"x": {"dtype": "bf16", "shape": ["m", 64]}, "up": {"dtype": "bf16", "shape": [64, 100]},
               "gate": {"dtype": "bf16", "shape": [64, 100]}, "down": {"dtype": "bf16", "shape": [100, 64]}},
    "ops": [{"op": "tanh", "in": ["x"], "out": ["t"]}, {"op": "matmul", "in": ["t", "up"], "out": ["u"]},
            {"op": "matmul", "in": ["x", "gate"], "out": ["g"]}, {"op": "silu", "in": ["g"], "out": ["s"]},
            {"op": "mul", "in": ["s", "u"], "out": ["h"]}, {"op": "matmul", "in": ["h", "down"], "out": ["y"]},
            {"op": "reduce", "in": ["y"], "out": ["top"], "kind": "amax"}, {"op": "div", "in": ["y", "top"], "out": ["z"]}],
    "outputs": {"y": {"dtype": "bf16"}, "top": {"dtype": "f32"}, "z": {"dtype": "f16"}}})")},
                  {Graph::from_json(R"({"name": "an overwritten input is read later",
    "inputs": {"c": {"dtype": "f32", "shape": [70, 64]}, "a": {"dtype": "bf16", "shape": [70, 64]},
               "b": {"dtype": "bf16", "shape": [64, 64]}},
    "ops": [{"op": "neg", "in": ["c"], "out": ["d"]}, {"op": "matmul", "in": ["a", "b"], "out": ["t"]},
            {"op": "add", "in": ["t", "c"], "out": ["e"]}],
    "outputs": {"d": {"dtype": "f32", "alias": "c"}, "e": {"dtype": "f32"}}})")}});
  }

  TEST_CASE("a total overwrites an input only after that input's last reader") {
    Graph graph("delayed scaling");
    const Value w = graph.input("w", DType::bf16, {64, 64});
    const Value y = graph.matmul(graph.input("x", DType::bf16, {70, 64}), w);
    const Value scale = graph.relu(graph.input("old_top", DType::f32, {}));
    graph.output("top", graph.reduce(y, Reduction::amax), DType::f32, {.alias = "old_top"});
    graph.output("z", graph.mul(graph.matmul(y, w), scale), DType::f32);
    check_on_gpu({{graph, "", {.inputs = {{"old_top", {0.25}}}}}});
  }
}

}  // namespace kiln::test
