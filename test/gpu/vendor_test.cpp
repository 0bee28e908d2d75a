// cuBLASLt and cuDNN on a real GPU.
#include <doctest/doctest.h>

#include "api/session/access.h"
#include "api/tuning/candidates.h"
#include "jit/launch/device_handles.h"
#include "jit/vendor/cublaslt/library.h"
#include "jit/vendor/cudnn/library.h"
#include "test/gpu/draws.h"
#include "test/gpu/tuning.h"
#include "test/support/backward_case.h"
#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"

namespace kiln::test {
namespace {

Graph projection() {
  Graph graph("projection");
  const Value x = graph.input("x", DType::bf16, {"m", 2048});
  graph.output("y", graph.matmul(x, graph.input("w", DType::bf16, {2048, 256}, {1, 2048})), DType::bf16);
  return graph;
}

bool is_installed(const Vendor& vendor) {
  try {
    return has_gpu() && vendor.open().version() > 0;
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

Graph causal_prefill() {
  Graph graph("prefill");
  const auto input = [&](const char* name, int heads) {
    return graph.input(name, DType::bf16, {2, "s", heads, 64});
  };
  const Value q = input("q", 4), k = input("k", 2), v = input("v", 2);
  graph.output("o", graph.sdpa(q, k, v, {.causal = Causal::bottom_right}).o, DType::bf16);
  return graph;
}

struct DenseDraws : Draws {
  template <class Case>
  Graph draw(Case one) {
    one.batch = up_to(3);
    one.queries = pick(128, up_to(300), up_to(700));
    one.keys = pick(one.queries, one.queries, up_to(700));
    one.kv_heads = up_to(2);
    one.heads = one.kv_heads * up_to(3);
    one.qk_size = one.v_size = pick(64, 72, 128, 256);
    one.options = options();
    one.options.softcap = 0;
    one.options.lse_base2 = false;
    return one.graph();
  }
};

void check_captured(const Plan& plan, Trial trial) {
  const Workspace workspace = trial.workspace(32 << 20);
  const DeviceStream stream(system_driver());
  const DeviceGraph captured(stream, [&] { plan.execute(trial.views(), stream.get(), workspace); });
  captured.replay();
  stream.synchronize();
  const Verdict verdict = trial.verify();
  CHECK_MESSAGE(verdict.passed, verdict.message);
}

}  // namespace

TEST_SUITE("cublaslt" * doctest::skip(!is_installed(cublaslt::vendor))) {
  TEST_CASE("cublaslt: each suggestion is right, for every layout and dtype and with a bias") {
    std::vector<GemmSpec> specs;
    for (const char* layout : {"rrr", "rrc", "rcr", "rcc", "crr", "crc", "ccr", "ccc"})
      specs.push_back({200, 328, 264, layout});
    specs.push_back({203, 133, 71, "rcr", DType::f16, DType::f32, 8});
    specs.push_back({200, 328, 264, "rcr", DType::f32, DType::f32});
    specs.push_back({1, 512, 8192});
    const auto add_bias = [](Graph& graph, Value result) {
      return graph.add(result, graph.input("bias", DType::bf16, {1024}));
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

  TEST_CASE("cublaslt: FP8 is right with each kind of scale" *
            doctest::skip(!has_gpu() || !system_machine().profile(0).has(Feature::wgmma))) {
    using namespace formats;
    constexpr FactorSpec unscaled{DType::e4m3}, one_scale{DType::e4m3, ScaleSpec{0, 0}};
    std::vector<KernelCase> cases;
    for (const ScaledSpec& spec : std::vector<ScaledSpec>{
             {200, 336, 272, unscaled, unscaled},
             {200, 336, 272, one_scale, one_scale},
             {.m = 7, .n = 336, .k = 272, .a = wide_fp8, .b = unscaled, .result = DType::f32},
             {200, 336, 272, fp8, fp8},
             {.m = 200, .n = 336, .k = 272, .a = fp8, .b = one_scale, .dual = true},
             {200, 384, 512, outer_major(fp8_rows), fp8_blocks},
             {200, 384, 512, outer_major(fp8_rows), outer_major(fp8_rows)}}) {
      const Graph graph = scaled_graph(spec);
      const std::vector<std::string> plans = library_plans(graph);
      CHECK_MESSAGE(!plans.empty(), graph.name());
      for (const std::string& plan : plans) cases.push_back({graph, plan});
      cases.push_back({graph, "cublaslt[workspace=0]"});
    }
    // Kiln's kernels take these, for which the library needs Blackwell.
    for (const ScaledSpec& spec :
         std::vector<ScaledSpec>{{200, 336, 512, swizzled(mxfp8), swizzled(mxfp8)},
                                 {200, 336, 512, swizzled(nvfp4), swizzled(nvfp4)}}) {
      CHECK(library_plans(scaled_graph(spec)).empty());
      cases.push_back({scaled_graph(spec), "cublaslt[workspace=0]"});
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
        check_captured(plan, Trial(graph, {{"m", m}}));
      }
    }
  }
}

TEST_SUITE("cudnn" * doctest::skip(!is_installed(cudnn::vendor))) {
  TEST_CASE("cudnn: seeded dense cases are right in both passes, and it takes most of them") {
    DenseDraws draws{{std::mt19937(1)}};
    std::vector<KernelCase> cases;
    int taken = 0;
    for (int draw = 0; draw < 40; ++draw) {
      const DType dtype = draws.pick(DType::bf16, DType::f16);
      const bool is_forward = draw % 2 == 0;
      const Graph graph = is_forward ? draws.draw(AttentionCase{.dtype = dtype,
                                                                .result = dtype,
                                                                .lse = draw % 4 == 0,
                                                                .amax = false,
                                                                .token_gap = draws.pick(0, 8)})
                                     : draws.draw(BackwardCase{.dtype = dtype});
      taken += library_plans(graph).empty() ? 0 : 1;
      cases.push_back({graph, is_forward ? "cudnn" : "cudnn_backward"});
    }
    CHECK(taken > 25);
    check_on_gpu(cases);
  }

  TEST_CASE_FIXTURE(Tuning, "cudnn: it competes in the mode best") {
    const WarmOptions sizes{.dims = {{"s", {1000}}}};
    const int own = open().tune({causal_prefill()}, sizes, briefly).timed;
    CHECK(own > 0);
    CHECK(open(Mode::best).tune({causal_prefill()}, sizes, briefly).timed == 1);
    CHECK(warnings == std::vector<std::string>{});
  }

  TEST_CASE_FIXTURE(Tuning, "cudnn: a pin serves each length, and its first use can be captured") {
    Graph graph = causal_prefill();
    graph.set_dims("s", {1000});
    const std::int64_t pinned_at = 1000;
    const std::string name = library_plans(graph, {&pinned_at, 1}).at(0);
    open().pin(graph, name);
    const Plan plan = open().plan(graph);
    for (const int length : {300, 777, 1024}) {
      CHECK(plan.prepare({{"s", length}}).name() == name);
      check_captured(plan, Trial(graph, {{"s", length}}));
    }
  }
}

}  // namespace kiln::test
