// The GEMM kernels against the reference, element by element.
#include <doctest/doctest.h>

#include <array>
#include <random>

#include "jit/support/format.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

const std::vector<std::string> one_of_each_kernel{"hopper_gemm", "hopper_gemm[n=64,buffers=0]",
                                                  "hopper_split[split=2]", "hopper_split[swap=0,split=3]",
                                                  "general_gemm"};

}  // namespace

TEST_SUITE("GEMMs" * needs_gpu()) {
  TEST_CASE("common shapes are right on the rule's plan") {
    std::vector<KernelCase> cases;
    for (const auto& [m, n, k] : {std::array{256, 256, 128},
                                  {128, 256, 64},
                                  {1024, 1024, 512},
                                  {512, 2048, 256},
                                  {4096, 4096, 1024},
                                  {128, 128, 64},
                                  {2048, 512, 128},
                                  {256, 4096, 512},
                                  {3, 50257, 768},
                                  {300, 50257, 64},
                                  {70, 576, 2880}}) {
      cases.push_back({gemm_graph({m, n, k})});
    }
    check_on_gpu(cases);
  }

  TEST_CASE("every layout and dtype is right on every kernel") {
    std::vector<Graph> graphs;
    for (const char* layout : {"rrr", "rrc", "rcr", "rcc", "crr", "crc", "ccr", "ccc"}) {
      graphs.push_back(gemm_graph({200, 328, 264, layout}));
      graphs.push_back(
          gemm_graph({203, 133, 71, layout, DType::f16, layout[0] == 'r' ? DType::f32 : DType::f16, 8}));
    }
    check_on_gpu(on_each(graphs, one_of_each_kernel));
  }

  TEST_CASE("every plan that the rule offers is right, over several waves and with ragged edges") {
    std::vector<KernelCase> cases;
    for (const char* layout : {"rcr", "crr"}) {
      const Graph graph = gemm_graph({3000, 3336, 1096, layout});
      for (const std::string& plan : offered_gemms(layout)) cases.push_back({graph, plan});
    }
    check_on_gpu(cases);
  }

  TEST_CASE("seeded odd shapes are right") {
    std::mt19937 random(2);
    const auto extent = [&] { return 1 + static_cast<std::int64_t>(random() % (4U << random() % 10)); };
    const auto order = [&] { return "rc"[random() % 2]; };
    std::vector<KernelCase> cases;
    for (int i = 0; i < 150; ++i) {
      const DType operands = std::array{DType::bf16, DType::bf16, DType::f16, DType::f32}[random() % 4];
      GemmSpec spec{extent(),           extent(),
                    extent(),           {order(), order(), order()},
                    operands,           i % 3 == 0 ? DType::f32 : operands,
                    i % 5 == 0 ? 1 : 8, i % 2 == 0};
      if (i % 4 == 1) spec.epilogue = mixed_epilogue(spec.m, spec.n);
      cases.push_back({gemm_graph(spec)});
    }
    check_on_gpu(cases);
  }

  TEST_CASE("epilogues are right on every kernel") {
    std::vector<Graph> graphs;
    for (const char* layout : {"rcr", "rcc"}) {
      graphs.push_back(
          gemm_graph({.m = 264, .n = 200, .k = 136, .layout = layout, .epilogue = mixed_epilogue(264, 200)}));
    }
    graphs.push_back(Graph::from_json(R"({"name": "in place, two outputs",
    "inputs": {"a": {"dtype": "f16", "shape": [300, 64]}, "b": {"dtype": "f16", "shape": [64, 264]},
               "c": {"dtype": "f32", "shape": [300, 264]}},
    "ops": [{"op": "matmul", "in": ["a", "b"], "out": ["t"]}, {"op": "add", "in": ["t", "c"], "out": ["d"]},
            {"op": "silu", "in": ["d"], "out": ["e"]}],
    "outputs": {"d": {"dtype": "f32", "alias": "c"}, "e": {"dtype": "bf16"}}})"));
    check_on_gpu(on_each(graphs, one_of_each_kernel));
  }

  TEST_CASE("deferred stores arrive, however short the next tile is") {
    std::vector<Graph> graphs;
    for (const std::int64_t k : {64, 200, 1096}) graphs.push_back(gemm_graph({600, 776, k}));
    graphs.push_back(gemm_graph({.m = 603, .n = 771, .k = 136, .result = DType::f16, .pitch_multiple = 8}));
    graphs.push_back(Graph::from_json(R"({"name": "batched, in place, with a total",
    "inputs": {"a": {"dtype": "f16", "shape": [3, 300, 320]},
               "b": {"dtype": "f16", "shape": [320, 520], "stride": [1, 320]},
               "c": {"dtype": "bf16", "shape": [3, 300, 520]}},
    "ops": [{"op": "matmul", "in": ["a", "b"], "out": ["t"]}, {"op": "add", "in": ["t", "c"], "out": ["d"]},
            {"op": "reduce", "kind": "amax", "in": ["d"], "out": ["top"]}],
    "outputs": {"d": {"dtype": "bf16", "alias": "c"}, "top": {"dtype": "f32"}}})"));
    for (Graph& graph : graphs) graph.set_constraints({.max_sms = 2});
    check_on_gpu(on_each(graphs, {"hopper_gemm[n=256,cluster_m=2]", "hopper_gemm[m=256,n=128,hold=3]",
                                  "hopper_gemm[m=64,n=112,k=128]"}));
  }

  TEST_CASE("seeded random epilogues are right") {
    std::vector<KernelCase> cases;
    for (unsigned seed = 0; seed < 200; ++seed) {
      const Graph graph = random_epilogue_graph(seed);
      const std::vector<std::string> plans = ranked_plans(graph);
      cases.push_back({graph, plans[seed % plans.size()]});
    }
    check_on_gpu(cases);
  }

  TEST_CASE("batches broadcast, by shape or by a stride of 0") {
    std::vector<Graph> graphs;
    using Sizes = std::vector<Size>;
    const auto add = [&](const Sizes& a, const Sizes& b, const Sizes& b_strides = {}) {
      Graph& graph = graphs.emplace_back(fmt::format("batch {}", graphs.size()));
      const Value left = graph.input("a", DType::bf16, a);
      const Value gemm = graph.matmul(left, graph.input("b", DType::bf16, b, b_strides));
      graph.output("c", graph.add(gemm, graph.input("bias", DType::f32, {b.back()})), DType::bf16);
    };
    add({5, 70, 64}, {5, 64, 136});
    add({300, 130, 64}, {64, 72});
    add({2, 1, 3, 40, 72}, {4, 1, 72, 80});
    add({37, 1, 128}, {128, 264});
    add({6, 40, 64}, {6, 64, 64}, {0, 64, 1});
    check_on_gpu(on_each(graphs, one_of_each_kernel));
  }

  TEST_CASE("offsets have 64 bits") {
    Graph graph("wide rows");
    const Value a = graph.input("a", DType::bf16, {160, 64}, {1 << 25, 1});
    graph.output("c", graph.matmul(a, graph.input("b", DType::bf16, {64, 64})), DType::bf16,
                 {.stride = {1 << 25, 1}});
    for (const std::string& plan : one_of_each_kernel) check_on_gpu({{graph, plan}});
  }

  TEST_CASE("a symbolic size may be 0") {
    std::vector<KernelCase> cases;
    for (const std::string empty : {"m", "n", "k"}) {
      Graph graph("empty " + empty);
      const Value a = graph.input("a", DType::bf16, {"m", "k"});
      const Value gemm = graph.matmul(a, graph.input("b", DType::bf16, {"k", "n"}));
      graph.output("c", graph.add(gemm, graph.constant(3)), DType::bf16);
      for (const char* symbol : {"m", "n", "k"}) graph.set_dims(symbol, {symbol == empty ? 0 : 24});
      cases.push_back({graph});
    }
    check_on_gpu(cases);
  }
}

}  // namespace kiln::test
