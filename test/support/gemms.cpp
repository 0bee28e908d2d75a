// Graphs of GEMMs, for the tests of engines, rules and kernels.
#include "test/support/gemms.h"

#include <array>
#include <random>

#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln::test {

Graph gemm_graph(const GemmSpec& spec) {
  const auto strides = [&](int tensor, std::int64_t rows, std::int64_t columns) -> std::vector<Size> {
    if (spec.layout[tensor] == 'r') return {round_up(columns, spec.pitch_multiple), 1};
    return {1, round_up(rows, spec.pitch_multiple)};
  };
  Graph graph(fmt::format("{}x{}x{} {} {} to {} pitch {}", spec.m, spec.n, spec.k, spec.layout,
                          dtype_name(spec.operands), dtype_name(spec.result), spec.pitch_multiple));
  const Value a = graph.input("a", spec.operands, {spec.m, spec.k}, strides(0, spec.m, spec.k));
  const Value b = graph.input("b", spec.operands, {spec.k, spec.n}, strides(1, spec.k, spec.n),
                              {.constant = spec.constant});
  const Value result = graph.matmul(a, b, spec.precision);
  graph.output("c", spec.epilogue ? spec.epilogue(graph, result) : result, spec.result,
               {.stride = strides(2, spec.m, spec.n)});
  return graph;
}

Graph random_epilogue_graph(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](std::size_t end) { return static_cast<int>(random() % end); };
  const auto any_dtype = [&] { return std::array{DType::bf16, DType::f16, DType::f32}[below(3)]; };
  const int m = 1 + below(below(2) == 0 ? 40 : 700);
  const int n = 8 * (1 + below(90));
  const int k = 8 * (1 + below(80));
  Graph graph(fmt::format("epilogue {}: {}x{}x{}", seed, m, n, k));
  const Value x = graph.input("x", DType::bf16, {m, k});
  const std::vector<Size> layout = below(3) == 0 ? std::vector<Size>{n, 1} : std::vector<Size>{1, k};
  const auto gemm = [&](const char* name) {
    const Value raw = graph.matmul(x, graph.input(name, DType::bf16, {k, n}, layout));
    return graph.mul(raw, graph.constant(1.0 / 32));
  };

  std::vector<Value> values{gemm("w")};
  if (below(2) == 0) {
    const Value gate = graph.silu(values.back());
    values.push_back(graph.mul(gate, gemm("dual")));
  }
  for (int step = below(6); step > 0; --step) {
    std::vector<Value> operands{values.back()};
    if (below(2) == 0) {
      values.push_back(graph.pointwise(
          std::array{"relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "abs", "neg"}[below(8)],
          operands));
      continue;
    }
    const std::array<std::vector<Size>, 4> shapes{{{n}, {m, 1}, {m, n}, {1}}};
    const std::size_t kind = below(5);
    const DType dtype = any_dtype();
    operands.push_back(kind == 4 ? values[below(values.size())]
                                 : graph.input(fmt::format("in{}", step), dtype, shapes[kind]));
    values.push_back(graph.pointwise(std::array{"add", "sub", "mul", "max", "min"}[below(5)], operands));
  }

  const bool has_total = below(3) == 0;
  if (has_total)
    graph.output("total", graph.reduce(values.back(), static_cast<Reduction>(below(3))), DType::f32);
  if (!has_total || below(4) != 0) graph.output("y", values.back(), any_dtype());
  if (below(4) == 0) graph.output("earlier", values[below(values.size())], DType::bf16);
  return graph;
}

std::function<Value(Graph&, Value)> mixed_epilogue(std::int64_t m, std::int64_t n) {
  return [=](Graph& graph, Value result) {
    const Value bias = graph.input("bias", DType::bf16, {n});
    const Value gain = graph.input("gain", DType::f32, {m, 1});
    const Value residual = graph.input("residual", DType::f16, {m, n});
    const Value alpha = graph.input("alpha", DType::f32, {1});
    const Value scaled = graph.mul(graph.mul(result, alpha), graph.constant(0.125));
    return graph.add(graph.mul(graph.gelu(graph.add(scaled, bias)), gain), residual);
  };
}

}  // namespace kiln::test
