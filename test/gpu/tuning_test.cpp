// The tuner on a real GPU.
#include <doctest/doctest.h>

#include <cmath>

#include "api/ops/attention.h"
#include "api/session/access.h"
#include "api/tuning/tune.h"
#include "jit/launch/device_handles.h"
#include "test/gpu/tuning.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

// c = a * b + c, over [m, 64] x [64, 64].
Graph accumulation() {
  Graph graph("accumulation");
  const Value a = graph.input("a", DType::bf16, {"m", 64});
  const Value gemm = graph.matmul(a, graph.input("b", DType::bf16, {64, 64}));
  graph.output("d", graph.add(gemm, graph.input("c", DType::bf16, {"m", 64})), DType::bf16, {.alias = "c"});
  graph.set_dims("m", {64});
  return graph;
}

int node_count(const DeviceGraph& graph) {
  std::size_t count = 0;
  system_driver().graph_nodes(graph.get(), nullptr, &count);
  return static_cast<int>(count);
}

}  // namespace

TEST_SUITE("tuning" * needs_gpu()) {
  TEST_CASE_FIXTURE(Tuning, "tuning: it leaves the caller's tensors and capture alone, and times once") {
    const Graph graph = accumulation();
    Trial trial(graph, {{"m", 64}}, {.inputs = {{"a", {1}}, {"b", {1}}, {"c", {1}}}});
    const Workspace workspace = trial.workspace(32 << 20);
    const DeviceStream stream(system_driver());
    const Session session = open();
    const DeviceGraph captured(stream, [&] {
      CHECK(session.tune({graph}, {}, briefly).timed == 3);
      session.plan(graph).execute(trial.views(), stream.get(), workspace);
    });
    CHECK(node_count(captured) == 1);
    captured.replay();
    stream.synchronize();
    CHECK(trial.read("d") == std::vector<double>(4096, 65));

    CHECK(open().tune({graph}, {}, briefly).timed == 0);
    CHECK(open().tune({graph}, {}, {4, briefly.budget}).timed == 1);
    REQUIRE(session.list().size() == 1);
    CHECK(session.list()[0].margin.value() >= -0.01);
    CHECK(session.list()[0].tflops.value() > 0);
  }

  TEST_CASE_FIXTURE(Tuning, "tuning: paged attention gets valid lengths, pages and strides") {
    ops::Attention op{.heads = 8, .kv_heads = 2, .qk_size = 128, .v_size = 128};
    op.q = op.k = op.v = op.o = {DType::bf16, 3};
    op.key_lengths = true;
    op.page_size = 16;
    const WarmResult result = open().tune(
        {op.graph()}, {.dims = {{"batch", {2}}, {"queries", {1}}, {"max_pages", {200}}}}, briefly);
    CHECK(result.timed == 3);
    CHECK(warnings == std::vector<std::string>{});
  }

  TEST_CASE_FIXTURE(Tuning, "tuning: a plan that disagrees is found out, also if it has passed before") {
    const Graph graph = accumulation();
    Graph other("the same tensors, another sum");
    const Value a = other.input("a", DType::bf16, {"m", 64});
    const Value gemm = other.matmul(a, other.input("b", DType::bf16, {64, 64}));
    other.output("d", other.sub(gemm, other.input("c", DType::bf16, {"m", 64})), DType::bf16, {.alias = "c"});
    const Plan right = open().plan(graph), wrong = open().plan(other);
    CHECK(Trial(graph, {{"m", 64}}).agree({right, open().plan(graph, {"general_gemm"})}));
    const auto outcomes = tuning::benchmark_on_gpu({{{"m", 64}}, {right, wrong}, std::nullopt, 1});
    CHECK(std::isfinite(outcomes.at(0).time_us));
    CHECK(std::isinf(outcomes.at(1).time_us));
    CHECK(mentions(outcomes.at(1).fault, "should be"));
    CHECK(std::isfinite(tuning::benchmark_on_gpu({{{"m", 64}}, {right}, wrong, 1}).at(0).time_us));
  }
}

}  // namespace kiln::test
