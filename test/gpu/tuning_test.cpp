// The tuner and cuBLASLt on a real GPU.
#include <doctest/doctest.h>

#include <cmath>

#include "api/ops/attention.h"
#include "api/session/access.h"
#include "api/tuning/candidates.h"
#include "api/tuning/tune.h"
#include "jit/launch/device_handles.h"
#include "jit/vendor/cublaslt/library.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"
#include "test/support/scratch_cache.h"

namespace kiln::test {
namespace {

constexpr TuneOptions briefly{.candidates = 3, .budget = std::chrono::milliseconds(5)};

struct Tuning : ScratchCache {
  Session open(Mode mode = Mode::own) {
    return Session(
        {.cache_dir = folder,
         .mode = mode,
         .log_level = LogLevel::warning,
         .log_sink = [this](LogLevel, std::string_view message) { warnings.emplace_back(message); }});
  }
};

// c = a * b + c, over [m, 64] x [64, 64].
Graph accumulation() {
  Graph graph("accumulation");
  const Value a = graph.input("a", DType::bf16, {"m", 64});
  const Value product = graph.matmul(a, graph.input("b", DType::bf16, {64, 64}));
  graph.output("d", graph.add(product, graph.input("c", DType::bf16, {"m", 64})), DType::bf16,
               {.alias = "c"});
  graph.set_dims("m", {64});
  return graph;
}

Graph projection() {
  Graph graph("projection");
  const Value x = graph.input("x", DType::bf16, {"m", 2048});
  graph.output("y", graph.matmul(x, graph.input("w", DType::bf16, {2048, 256}, {1, 2048})), DType::bf16);
  return graph;
}

bool has_cublaslt() {
  try {
    return has_gpu() && cublaslt::vendor.open().version() > 0;
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::string> library_plans(const Graph& graph, Values symbols = {}) {
  const ContextScope scope(system_machine(), current_device);
  std::vector<std::string> names;
  for (const PlanSpec& plan :
       tuning::vendor_plans(system_machine(), Request(graph, ""), symbols, system_machine().profile(0),
                            PlanSpec::parse("general_gemm[tile=64]")))
    names.push_back(plan.name());
  return names;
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
    const Value product = other.matmul(a, other.input("b", DType::bf16, {64, 64}));
    other.output("d", other.sub(product, other.input("c", DType::bf16, {"m", 64})), DType::bf16,
                 {.alias = "c"});
    const Plan right = open().plan(graph), wrong = open().plan(other);
    CHECK(Trial(graph, {{"m", 64}}).agree({right, open().plan(graph, {"general_gemm"})}));
    const auto outcomes = tuning::benchmark_on_gpu({{{"m", 64}}, {right, wrong}, std::nullopt, 1});
    CHECK(std::isfinite(outcomes.at(0).time_us));
    CHECK(std::isinf(outcomes.at(1).time_us));
    CHECK(mentions(outcomes.at(1).fault, "should be"));
    CHECK(std::isfinite(tuning::benchmark_on_gpu({{{"m", 64}}, {right}, wrong, 1}).at(0).time_us));
  }
}

TEST_SUITE("cublaslt" * doctest::skip(!has_cublaslt())) {
  TEST_CASE("cublaslt: each suggestion is right, for every layout and dtype and with a bias") {
    std::vector<GemmSpec> specs;
    for (const char* layout : {"rrr", "rrc", "rcr", "rcc", "crr", "crc", "ccr", "ccc"})
      specs.push_back({200, 328, 264, layout});
    specs.push_back({203, 133, 71, "rcr", DType::f16, DType::f32, 8});
    specs.push_back({200, 328, 264, "rcr", DType::f32, DType::f32});
    specs.push_back({1, 512, 8192});
    const auto add_bias = [](Graph& graph, Value product) {
      return graph.add(product, graph.input("bias", DType::bf16, {1024}));
    };
    for (const int m : {1, 16, 700}) specs.push_back({.m = m, .n = 1024, .k = 4096, .epilogue = add_bias});
    specs.push_back({.m = 200, .n = 328, .k = 264, .epilogue = mixed_epilogue(200, 328)});
    std::vector<KernelCase> cases;
    for (const GemmSpec& spec : specs) {
      const Graph graph = gemm_graph(spec);
      const std::vector<std::string> plans = library_plans(graph);
      CHECK_MESSAGE(!plans.empty(), graph.name());
      for (const std::string& plan : plans) cases.push_back({graph, plan});
      cases.push_back({graph, "cublaslt[workspace=0]"});
    }
    check_on_gpu(cases);
  }

  TEST_CASE_FIXTURE(Tuning, "cublaslt: it competes in the mode best") {
    CHECK(open(Mode::best).tune({projection()}, {.dims = {{"m", {300}}}}, briefly).timed >
          briefly.candidates);
    CHECK(open(Mode::best).tune({projection()}, {.dims = {{"m", {300}}}}, briefly).timed == 0);
    CHECK(warnings == std::vector<std::string>{});
  }

  TEST_CASE_FIXTURE(Tuning, "cublaslt: an algorithm serves other sizes, and its first use can be captured") {
    const Graph graph = projection();
    for (const std::int64_t tuned_at : {1, 4096}) {
      const Plan plan = open().plan(graph, {library_plans(graph, {&tuned_at, 1}).at(0)});
      for (const int m : {1, 7, 1000}) {
        Trial trial(graph, {{"m", m}});
        const Workspace workspace = trial.workspace(32 << 20);
        const DeviceStream stream(system_driver());
        const DeviceGraph captured(stream, [&] { plan.execute(trial.views(), stream.get(), workspace); });
        captured.replay();
        stream.synchronize();
        const Verdict verdict = trial.verify();
        CHECK_MESSAGE(verdict.passed, verdict.message);
      }
    }
  }
}

}  // namespace kiln::test
