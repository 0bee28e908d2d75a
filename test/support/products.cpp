// Graphs of matrix products, for the tests of engines, rules and kernels.
#include "test/support/products.h"

#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln::test {

Graph product_graph(const ProductSpec& spec) {
  const auto strides = [&](int tensor, std::int64_t rows, std::int64_t columns) -> std::vector<Size> {
    if (spec.layout[tensor] == 'r') return {round_up(columns, spec.pitch_multiple), 1};
    return {1, round_up(rows, spec.pitch_multiple)};
  };
  Graph graph(fmt::format("{}x{}x{} {} {} to {} pitch {}", spec.m, spec.n, spec.k, spec.layout,
                          dtype_name(spec.operands), dtype_name(spec.result), spec.pitch_multiple));
  const Value a = graph.input("a", spec.operands, {spec.m, spec.k}, strides(0, spec.m, spec.k));
  const Value b = graph.input("b", spec.operands, {spec.k, spec.n}, strides(1, spec.k, spec.n),
                              {.constant = spec.constant});
  const Value product = graph.matmul(a, b);
  graph.output("c", spec.epilogue ? spec.epilogue(graph, product) : product, spec.result,
               {.stride = strides(2, spec.m, spec.n)});
  return graph;
}

std::function<Value(Graph&, Value)> mixed_epilogue(std::int64_t m, std::int64_t n) {
  return [=](Graph& graph, Value product) {
    const Value bias = graph.input("bias", DType::bf16, {n});
    const Value gain = graph.input("gain", DType::f32, {m, 1});
    const Value residual = graph.input("residual", DType::f16, {m, n});
    const Value alpha = graph.input("alpha", DType::f32, {1});
    const Value scaled = graph.mul(graph.mul(product, alpha), graph.constant(0.125));
    return graph.add(graph.mul(graph.gelu(graph.add(scaled, bias)), gain), residual);
  };
}

}  // namespace kiln::test
