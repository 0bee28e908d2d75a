// Which side leads by default on a GPU where Kiln's kernels have never been timed.
#include <cstdlib>

#include "api/tuning/tune.h"
#include "jit/graph/graph_def.h"
#include "test/api/session/rig.h"
#include "test/support/backward_case.h"
#include "test/support/formats.h"
#include "test/support/gemms.h"

namespace kiln {
namespace {

struct CountingLibrary : VendorLibrary {
  int version() const override { return 130100; }
  std::vector<std::vector<int>> suggest(const void* /*call*/, int /*most*/) const override { return {}; }
  bool run(const void* /*call*/, CUstream /*stream*/) const override {
    ++calls;
    return serves;
  }

  bool serves = true;
  mutable int calls = 0;
};

struct Ampere : Rig {
  explicit Ampere(const VendorLibrary* library) : Rig(library) { recorder.major_version = {8, 8}; }

  std::string chosen(const SessionOptions& options = {}) {
    return open(options).plan(graph).prepare({}).name();
  }

  const Graph graph = test::gemm_graph({64, 64, 64});
};

struct WithLibrary : CountingLibrary, Ampere {
  WithLibrary() : Ampere(this) {}
};

struct WithoutLibrary : Ampere {
  WithoutLibrary() : Ampere(nullptr) { setenv("KILN_CUBLASLT", "/nowhere", 1); }
  ~WithoutLibrary() { unsetenv("KILN_CUBLASLT"); }
};

constexpr const char* library_chooses = "cublaslt[version=0,workspace=0,";

TEST_CASE("the rule puts the library first only off Hopper, and before an epilogue only on SM100") {
  const Graph plain = test::gemm_graph({512, 512, 512});
  const Graph fused =
      test::gemm_graph({.m = 512, .n = 512, .k = 512, .epilogue = test::mixed_epilogue(512, 512)});
  const auto leads = [](const Graph& graph, const char* gpu, std::optional<Mode> mode = {}) {
    const Explanation found = Session({.gpu = gpu, .mode = mode}).explain(graph, {});
    const bool is_first = found.plans.at(0).plan.starts_with(library_chooses);
    CHECK(is_first == std::any_of(found.declined.begin(), found.declined.end(),
                                  [](const auto& one) { return mentions(one.reason, "so cuBLASLt leads"); }));
    return is_first;
  };
  for (const std::string gpu : {"a100", "l40s", "h100", "b200", "rtx5090"}) {
    CAPTURE(gpu);
    CHECK(leads(plain, gpu.c_str()) == (gpu != "h100"));
    CHECK(leads(fused, gpu.c_str()) == (gpu == "b200"));
    CHECK_FALSE(leads(plain, gpu.c_str(), Mode::own));
  }
}

TEST_CASE("the libraries lead for FP8 where they have kernels, and for dense prefill") {
  using namespace test::formats;
  const auto leaders = [](const Graph& graph) {
    std::string gpus;
    for (const std::string gpu : {"a100", "l40s", "h100", "b200", "rtx5090"}) {
      if (Session({.gpu = gpu}).explain(graph, {}).plans.at(0).plan.starts_with("cu")) gpus += gpu + " ";
    }
    return gpus;
  };
  const auto of_gemm = [&](test::FactorSpec a, test::FactorSpec b) {
    return leaders(test::scaled_graph({512, 512, 512, a, b}));
  };
  CHECK(of_gemm(wide_fp8, {DType::e4m3}) == "l40s b200 rtx5090 ");
  CHECK(of_gemm(fp8, fp8) == "b200 ");
  CHECK(of_gemm(swizzled(mxfp8), swizzled(mxfp8)) == "b200 rtx5090 ");
  CHECK(of_gemm(swizzled(nvfp4), swizzled(nvfp4)) == "b200 rtx5090 ");
  CHECK(of_gemm(mxfp8, mxfp8).empty());
  CHECK(of_gemm(outer_major(fp8_rows), fp8_blocks).empty());

  AttentionCase forward{.result = DType::bf16, .queries = 900, .keys = 900, .amax = false};
  BackwardCase backward{.queries = 900, .keys = 900};
  for (const Graph& graph : {forward.graph(), backward.graph()})
    CHECK(leaders(graph) == "a100 l40s b200 rtx5090 ");
  forward.queries = 1;
  backward.deterministic = true;
  for (const Graph& graph : {forward.graph(), backward.graph()}) CHECK(leaders(graph).empty());
}

TEST_CASE_FIXTURE(WithLibrary, "Kiln's kernels take a call that the library declines, and only that") {
  const Graph attention = BackwardCase{.queries = 900, .keys = 900}.graph();
  for (const Graph& one : {graph, attention}) {
    Launch launch = open().plan(one).prepare({});
    std::vector<const void*> addresses(GraphAccess::def(one).tensors.size());
    for (int i = 0; i < std::ssize(addresses); ++i) addresses[i] = tensor_address(i);
    for (const bool is_served : {true, false}) {
      serves = is_served;
      recorder.launches.clear();
      launch.run(addresses, nullptr, ample_workspace());
      CHECK(recorder.launches.empty() == is_served);
    }
  }
  CHECK(calls == 4);
}

TEST_CASE_FIXTURE(WithLibrary, "the library leads with no workspace, until timings say otherwise") {
  const Plan plan = open().plan(graph);
  plan.prepare({}).run({tensor_address(0), tensor_address(1), tensor_address(2)}, nullptr);
  CHECK(calls == 1);
  CHECK(recorder.launches.empty());

  const auto timer = [](const tuning::Benchmark& benchmark) {
    std::vector<tuning::Outcome> outcomes;
    outcomes.reserve(benchmark.plans.size());
    for (const Plan& one : benchmark.plans)
      outcomes.push_back({one.prepare({}).name().starts_with("mma_gemm") ? 1.0 : 2.0});
    return outcomes;
  };
  CHECK(tuning::tune(open(), {graph}, {}, {.candidates = 1}, timer).timed == 2);
  CHECK(chosen({.compile = false}).starts_with("mma_gemm"));
  CHECK(cache.warnings.empty());
}

TEST_CASE_FIXTURE(WithoutLibrary, "without the library Kiln's kernels serve, and warming has built them") {
  SUBCASE("cold") { CHECK(chosen().starts_with("mma_gemm")); }
  SUBCASE("warm") { CHECK(open().warm({graph}).plans.at(0).plan.starts_with(library_chooses)); }
  for (const Mode mode : {Mode::best, Mode::own})
    CHECK(chosen({.mode = mode, .compile = false}).starts_with("mma_gemm"));
  CHECK(cache.warnings.empty());
}

TEST_CASE_FIXTURE(Rig, "the modes own and best use each other's plans of Kiln's kernels") {
  Mode warmed = Mode::own, served = Mode::best;
  SUBCASE("own serves best") {}
  SUBCASE("best serves own") { std::swap(warmed, served); }
  open({.mode = warmed}).warm({rectifier()});
  CHECK_NOTHROW(open({.mode = served, .compile = false}).plan(rectifier()).prepare({{"m", 4}}));
}

TEST_CASE_FIXTURE(WithLibrary,
                  "a caller who gives no workspace gets Kiln's own plan, if the library's needs one") {
  recorder.major_version = {10, 10};
  const Graph fused = layer.graph();
  const std::vector<TensorView> views = views_of(layer, 100);
  open().plan(fused).execute(views, nullptr, ample_workspace());
  CHECK(calls == 1);
  open().plan(fused).execute(views, nullptr);
  Launch launch = open().plan(fused).prepare({{"m", 100}});
  CHECK(launch.name().starts_with(library_chooses));
  launch.run(addresses_of(views), nullptr);
  CHECK(launch.name().starts_with("mma_gemm"));
  CHECK(calls == 1);
}

TEST_CASE_FIXTURE(
    Rig, "a GEMM that would split K or copy its operands runs without a workspace too, and says so") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Launch launch = open().plan(test::gemm_graph({256, 256, 4099, "rcr", dtype})).prepare({});
    CHECK(launch.workspace_bytes() > 0);
    launch.run({tensor_address(0), tensor_address(1), tensor_address(2)}, nullptr);
    CHECK(launch.workspace_bytes() == 0);
    CHECK(mentions(cache.warnings.back(), "with no workspace, general_gemm runs"));
  }
  CHECK(recorder.launches.size() == 2);
}

TEST_CASE_FIXTURE(WithLibrary,
                  "a launch that was resized into another bucket can still have its plan replaced") {
  recorder.major_version = {10, 10};
  Launch launch = open().plan(layer.graph()).prepare({{"m", 100}});
  launch.resize({{"m", 1000}});
  launch.run(addresses_of(views_of(layer, 1000)), nullptr);
  CHECK(launch.name().starts_with("mma_gemm"));
  CHECK(recorder.launches.size() == 1);
}

}  // namespace
}  // namespace kiln
