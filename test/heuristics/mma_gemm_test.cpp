// What the rule for mma.sync and widened GEMMs chooses.
#include <doctest/doctest.h>

#include <random>

#include "jit/engines/engine.h"
#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"

namespace kiln::test {
namespace {

using namespace formats;

std::string_view first_engine(const Graph& graph, const std::string& gpu) {
  return first_choice(graph, gpu).engine().name;
}

}  // namespace

TEST_CASE("MXFP4 weights stream past few rows, and go to wgmma for many where there is one") {
  const auto linear = [](int m) { return scaled_graph({m, 5760, 2880, {}, mxfp4}); };
  CHECK(first_engine(linear(16), "h100") == "mma_stream");
  CHECK(first_engine(linear(16), "a100") == "mma_stream");
  CHECK(first_engine(linear(4096), "h100") == "hopper_widen");
  CHECK(first_engine(linear(4096), "rtx5090") == "mma_gemm");
}

TEST_CASE("experts are ranked by the rows of one group") {
  const auto experts = [](int groups) {
    return scaled_graph({1024, 2880, 2880, {}, mxfp4, GroupedMatmulOp::Form::packed_rows, groups});
  };
  CHECK(first_engine(experts(128), "h100") == "mma_stream");
  CHECK(first_engine(experts(8), "h100") == "hopper_widen");
}

TEST_CASE("on every other GPU, any aligned GEMM is offered a plan for its tensor cores") {
  std::mt19937 random(5);
  const auto extent = [&] { return 2 + static_cast<std::int64_t>(random() % (2U << random() % 15)); };
  const auto order = [&] { return "rc"[random() % 2]; };
  for (int round = 0; round < 10; ++round) {
    for (const char* gpu : other_gpus) {
      const Graph plain =
          gemm_graph({extent(), extent(), extent(), {order(), order(), order()}, DType::f16, DType::f16, 8});
      const Graph duals = scaled_graph(
          {.m = extent(), .n = extent(), .k = 32 * extent(), .a = nvfp4, .b = mxfp8, .dual = true});
      for (const Graph* graph : {&plain, &duals})
        CHECK_MESSAGE(first_engine(*graph, gpu).starts_with("mma_"), graph->name());
    }
  }
}

}  // namespace kiln::test
