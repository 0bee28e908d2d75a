// The tuner checks an engine that has run on no hardware in a helper process, before it lets it compete.
#include <doctest/doctest.h>

#include <cstdlib>

#include "api/session/access.h"
#include "api/tuning/checker.h"
#include "api/tuning/tune.h"
#include "test/simulated/cases.h"
#include "test/simulated/planted.h"
#include "test/support/gemms.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

struct UnprovenGemm {
  // The simulator gives no times, so the unproven engine is said to be the faster.
  WarmResult tune() {
    const auto timer = [&](const tuning::Benchmark& benchmark) {
      std::vector<tuning::Outcome> outcomes;
      for (const Plan& plan : benchmark.plans) {
        timed.push_back(plan.prepare(benchmark.dims).name());
        outcomes.push_back({timed.back() == unproven ? 1.0 : 2.0});
      }
      return outcomes;
    };
    return tuning::tune(open(), {graph}, {}, {.candidates = 1}, timer);
  }

  Session open() {
    return Session({.cache_dir = cache.folder, .log_sink = [this](LogLevel, std::string_view text) {
                      cache.warnings.emplace_back(text);
                    }});
  }
  std::string chosen() { return open().plan(graph).prepare({}).name(); }

  // It never runs in this process, and its verdict is kept.
  void check_ruled_out(const Mutation& mutation, const std::string& reason) {
    plant(cache, {graph, unproven}, mutation);
    CHECK(tune().plans.at(0).plan == by_rule);
    CHECK(tune().timed == 0);
    CHECK(timed == std::vector{by_rule});
    CHECK(cache.warned_once(unproven + " is ruled out"));
    CHECK_MESSAGE(mentions(cache.warnings.at(0), reason), cache.warnings.at(0));
  }

  const Graph graph = gemm_graph({70, 72, 136});
  const std::string by_rule = ranked_plans(graph, present_gpu().description()).at(0);
  const std::string unproven = unproven_plans(graph, present_gpu().description()).at(0);
  ScratchCache cache;
  std::vector<std::string> timed;
};

struct Setting {
  Setting(const char* variable, const char* value) : name(variable) { setenv(name, value, 1); }
  ~Setting() { unsetenv(name); }

  const char* name;
};

}  // namespace

TEST_SUITE("an unproven engine" * doctest::skip(!simulates(Feature::tcgen05))) {
  TEST_CASE_FIXTURE(UnprovenGemm, "competes once it has passed, and not for being timed") {
    for (const auto& [plan, time_us] : {std::pair(by_rule, 2), {unproven, 1}})
      SessionAccess::record_timing(open().plan(graph, {plan}), {}, time_us);
    CHECK(chosen() == by_rule);
    CHECK(tune().timed == 1);
    CHECK(chosen() == unproven);
    CHECK(cache.warnings.empty());
  }

  TEST_CASE_FIXTURE(UnprovenGemm, "is ruled out if it is wrong") {
    check_ruled_out(Mutation::replacing("gemm/sm100/sm100_gemm.cuh", "step > 0);", "false);"), "should be");
  }

  TEST_CASE_FIXTURE(UnprovenGemm, "is ruled out if it faults") {
    check_ruled_out(
        Mutation::replacing("gemm/sm100/sm100_gemm.cuh", "tensor_address(16 * place,", "tensor_address(0,"),
        "lane 0 of tensor memory");
  }

  TEST_CASE_FIXTURE(UnprovenGemm, "is ruled out if it never ends") {
    const Setting deadline("KILN_CHECK_TIMEOUT", "0.05");
    check_ruled_out(
        Mutation::replacing("gemm/sm100/sm100_gemm.cuh", "writer.finish();", "for (;;) __nanosleep(1);"),
        "did not finish in 0.05 s");
  }

  TEST_CASE_FIXTURE(UnprovenGemm, "gets no verdict from a helper that cannot use the GPU") {
    open().plan(graph, {unproven}).prepare({});
    const std::string gpu = std::getenv("KILN_SIMULATED_GPU");
    setenv("KILN_SIMULATED_GPU", "none", 1);
    CHECK(tune().plans.at(0).plan == by_rule);
    setenv("KILN_SIMULATED_GPU", gpu.c_str(), 1);
    CHECK(cache.warned_once("could not be checked"));
    CHECK(tune().plans.at(0).plan == unproven);
  }
}

// This one runs on hardware too. The general kernel stands for an unproven one.
TEST_CASE("the helper finds a wrong and a faulting kernel, and this process keeps its GPU" * needs_gpu()) {
  const KernelCase one{gemm_graph({70, 72, 136}), "general_gemm[tile=64]"};
  const auto fault_with = [&](std::string_view right, std::string_view wrong) {
    ScratchCache cache;
    plant(cache, one, Mutation::replacing("gemm/general_gemm.cuh", right, wrong));
    return tuning::Checker(cache.folder, 0, one.graph, {}).fault_of(one.plan);
  };
  CHECK(mentions(fault_with("k += tile_k", "k += 2 * tile_k").value(), "should be"));
  CHECK_FALSE(
      mentions(fault_with("pdl_wait();", "*reinterpret_cast<volatile int*>(8) = 0;").value(), "should be"));
  CHECK_FALSE(fault_with("pdl_wait();", "pdl_wait(); "));
  check_on_gpu({one});
}

}  // namespace kiln::test
