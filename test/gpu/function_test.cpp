// Users' device functions in every kind of kernel, against the reference.
#include <doctest/doctest.h>

#include "kiln/session.h"
#include "test/support/functions.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {

TEST_SUITE("device functions" * needs_gpu()) {
  TEST_CASE("a function is right in the epilogue of each plan, in both forms") {
    std::vector<KernelCase> cases;
    for (const DeviceFunction& function : {soft_cap(), as_lto_ir(soft_cap())}) {
      for (const auto& [m, k] : {std::pair{9, 2048}, {1000, 256}, {70, 37}}) {
        const Graph graph = gemm_graph({.m = m, .n = 1032, .k = k, .epilogue = calling(function)});
        const std::vector<std::string> plans = ranked_plans(graph);
        cases.insert(cases.end(), {{graph}, {graph, plans.back()}});
      }
    }
    check_on_gpu(cases);
  }

  TEST_CASE("functions of both forms share a pointwise kernel") {
    const DeviceFunction wave{"wave",
                              "extern \"C\" float wave(float x, float y) { return sinf(40 * x) - x * y; }"};
    const DeviceFunction step{"step",
                              "float step(float x, float y) { return x > y ? 1 + erff(x) : floorf(y); }"};
    const DeviceFunction table{"table",
                               "__constant__ float levels[] = {1, 2, 4, 8};\n"
                               "extern \"C\" __noinline__ float table(float x, float y) {\n"
                               "  return levels[__float2int_rn(x) & 3] * y;\n}"};
    check_on_gpu({{chain_of({wave, step, table})},
                  {chain_of({step, as_lto_ir(wave), as_lto_ir(soft_cap())})},
                  {chain_of({as_lto_ir(table)})},
                  {gemm_graph({.m = 300, .n = 264, .k = 256, .epilogue = calling(wave)})},
                  {gemm_graph({.m = 300, .n = 264, .k = 256, .epilogue = calling(as_lto_ir(table))})}});
  }

  // The reference calls the function too, so this holds the call against ops that it computes by itself.
  TEST_CASE("a function gets its operands in order, and the check notices another function") {
    const auto graph_of = [](const auto& compute) {
      Graph graph("eight operands");
      std::vector<Value> operands;
      operands.reserve(8);
      for (int i = 0; i < 8; ++i)
        operands.push_back(graph.input(fmt::format("x{}", i), DType::f32, {i % 2 * 49 + 1, 72}));
      graph.output("y", compute(graph, operands), DType::f32);
      return graph;
    };
    const Graph built_in = graph_of([](Graph& graph, const std::vector<Value>& x) {
      Value sum = x[0];
      for (int i = 1; i < 8; ++i) sum = graph.add(graph.mul(sum, graph.constant(2)), x[i]);
      return sum;
    });
    const auto horner = [](const char* factor) {
      return DeviceFunction{
          "horner",
          fmt::format("extern \"C\" float horner(float a, float b, float c, float d, float e, "
                      "float f, float g, float h) {{\n  const float rest[] = {{b, c, d, e, f, g, h}};\n"
                      "  for (float x : rest) a = a * {} + x;\n  return a;\n}}",
                      factor)};
    };
    const auto with_call = [&](const DeviceFunction& function) {
      return graph_of([&](Graph& graph, const std::vector<Value>& x) { return graph.call(function, x); });
    };
    const Session session;
    const Graph right = with_call(horner("2"));
    CHECK(Trial(built_in, {}, {}).check(session.plan(right)).passed);
    CHECK(Trial(built_in, {}, {}).check(session.plan(with_call(as_lto_ir(horner("2"))))).passed);
    CHECK(Trial(right, {}, {}).check(session.plan(right)).passed);
    CHECK_FALSE(Trial(right, {}, {}).check(session.plan(with_call(horner("2.0001f")))).passed);
  }
}

}  // namespace kiln::test
