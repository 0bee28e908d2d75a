// Every engine against the reference, compiled for the GPU that scripts/simulate names.
#include <doctest/doctest.h>

#include <cmath>
#include <fstream>
#include <set>

#include "api/session/access.h"
#include "jit/support/format.h"
#include "test/simulated/cases.h"
#include "test/support/gemms.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

std::vector<KernelCase> all_small_cases() {
  std::vector<KernelCase> all;
  for (const auto family : {small_gemms, small_attention, extended_attention, small_elementwise}) {
    for (KernelCase& one : family(present_gpu())) all.push_back(std::move(one));
  }
  return all;
}

std::vector<std::vector<double>> run_outputs(const KernelCase& one) {
  Trial trial(one.graph, first_dims(one.graph), one.options);
  trial.run(Session().plan(one.graph, {one.plan}));
  return outputs_of(trial, one.graph);
}

// The largest difference, as a fraction of the largest finite value. One NaN alone makes it infinite.
double distance(const std::vector<double>& a, const std::vector<double>& b) {
  double largest = 0, difference = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a[i])) largest = std::max(largest, std::abs(a[i]));
    if (std::isnan(a[i]) != std::isnan(b[i])) return INFINITY;
    if (a[i] != b[i] && !std::isnan(a[i])) difference = std::max(difference, std::abs(a[i] - b[i]));
  }
  return difference == 0 ? 0 : difference / largest;
}

}  // namespace

TEST_SUITE("small cases" * needs_gpu()) {
  TEST_CASE("the GEMM engines are right") { check_on_gpu(small_gemms(present_gpu())); }
  TEST_CASE("the attention engines are right") { check_on_gpu(small_attention(present_gpu())); }
  TEST_CASE("attention's functions, padding and features of serving are right") {
    if (const auto cases = extended_attention(present_gpu()); !cases.empty()) check_on_gpu(cases);
  }
  TEST_CASE("the elementwise engines are right") { check_on_gpu(small_elementwise(present_gpu())); }

  TEST_CASE("random epilogues are right on the engines that the rule leaves to the tuner") {
    std::vector<KernelCase> cases;
    for (int seed = 0; seed < number_in("KILN_SWEEP_DRAWS", 4); ++seed) {
      const Graph graph = random_epilogue_graph(seed);
      const std::vector<std::string> plans = unproven_plans(graph, present_gpu().description());
      if (!plans.empty()) cases.push_back({graph, plans[seed % plans.size()]});
    }
    CHECK(cases.empty() != present_gpu().has(Feature::tcgen05));
    if (!cases.empty()) check_on_gpu(cases);
  }

  TEST_CASE("the unproven engines spill nothing") {
    for (const KernelCase& one : all_small_cases()) {
      if (one.plan.empty() || !PlanSpec::parse(one.plan).is_unproven()) continue;
      const auto record = SessionAccess::record(Session().plan(one.graph, {one.plan}), first_dims(one.graph));
      for (const Kernel& kernel : record->kernels)
        CHECK_MESSAGE(kernel.spill_bytes == 0, one.graph.name(), " ", one.plan);
    }
  }

  TEST_CASE("each engine that serves the GPU has a case") {
    std::set<const Engine*> used;
    for (const KernelCase& one : all_small_cases()) {
      const std::string name = emit_for(one.graph, one.plan, present_gpu().description()).variant.name;
      for (const Choice& choice : PlanSpec::parse(name).choices) used.insert(&choice.engine());
    }
    for (const Engine* engine : all_engines()) {
      CAPTURE(engine->name);
      if (engine->vendor == nullptr)
        CHECK(used.contains(engine) == engine->capability.architectures.contains(present_gpu().arch));
    }
  }
}

// scripts/calibrate runs this twice: the hardware writes the file, and the simulator reads it.
TEST_CASE("calibration" * doctest::skip()) {
  const char* path = std::getenv("KILN_CALIBRATION_FILE");
  REQUIRE(path != nullptr);
  const bool compares = system_driver().is_simulated;
  std::fstream file(path, std::ios::binary | (compares ? std::ios::in : std::ios::out));
  const std::vector<KernelCase> cases = all_small_cases();
  double worst = 0;
  for (const KernelCase& one : cases) {
    INFO(one.graph.name(), " ", one.plan);
    // A last digit of FP8 is an eighth, and of bf16 a 128th.
    const double rounding = one.graph.to_json().find("\"quantize\"") != std::string::npos ? 0x1p-3 : 0x1p-7;
    for (const std::vector<double>& output : run_outputs(one)) {
      std::vector<double> stored = output;
      const auto bytes = static_cast<std::streamsize>(stored.size() * sizeof(double));
      char* data = reinterpret_cast<char*>(stored.data());
      REQUIRE((compares ? file.read(data, bytes).good() : file.write(data, bytes).good()));
      CHECK(distance(stored, output) <= rounding);
      worst = std::max(worst, distance(stored, output) / rounding);
    }
  }
  MESSAGE(fmt::format("{} cases; the largest difference is {:.2f} of a last digit", cases.size(), worst));
}

}  // namespace kiln::test
