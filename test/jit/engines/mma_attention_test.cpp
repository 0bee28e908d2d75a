// Attention on the GPUs that have no wgmma. They are not at hand, so this is all that meets their own
// compilers.
#include <doctest/doctest.h>

#include <filesystem>

#include "kiln/session.h"
#include "test/support/attention_case.h"
#include "test/support/kernel_cases.h"

namespace kiln::test {

TEST_CASE("mma_attention compiles cleanly for each architecture") {
  const AttentionCase prefill{.result = DType::bf16,
                              .batch = 4,
                              .queries = 4096,
                              .keys = 4096,
                              .heads = 32,
                              .kv_heads = 8,
                              .qk_size = 128,
                              .v_size = 128,
                              .options = {.causal = Causal::bottom_right},
                              .amax = false};
  for (const std::string gpu : other_gpus) {
    AttentionCase laden = prefill;
    laden.dtype = gpu == "a100" ? DType::f16 : DType::e4m3;
    laden.qk_size = laden.v_size = gpu == "l40s" ? 128 : 256;
    laden.packed_q = laden.sinks = laden.amax = laden.o_amax = true;
    laden.page_size = laden.pages = 3;
    laden.options = {.causal = Causal::bottom_right, .window_left = 1000, .softcap = 30};
    check_compiles({{prefill.graph()}, {laden.graph()}}, gpu);
  }
  const AttentionCase unaligned{
      .keys = 4096, .heads = 4, .qk_size = 40, .v_size = 72, .amax = false, .head_gap = 1};
  check_compiles({{unaligned.graph()}}, "h100");
}

TEST_CASE("every example graph has a plan for each architecture, but for FP8 on Ampere") {
  for (const auto& file : std::filesystem::directory_iterator(KILN_SOURCE_DIR "/examples/graphs")) {
    const Graph graph = Graph::from_file(file.path().string());
    for (const std::string gpu : other_gpus) {
      INFO(graph.name(), " on ", gpu);
      const Explanation ranking = Session({.gpu = gpu}).explain(graph, first_dims(graph));
      if (gpu == "a100" && graph.name() == "attention_fp8") {
        CHECK(ranking.plans.empty());
        CHECK(std::ranges::any_of(ranking.declined, [](const auto& engine) {
          return engine.reason == "FP8 needs the tensor cores of sm_89 or later, and this is sm_80";
        }));
        continue;
      }
      REQUIRE(!ranking.plans.empty());
      for (const Step& step : emit_for(graph, ranking.plans[0].plan, gpu).variant.steps)
        CHECK(step.shape.shared_bytes <= gpu_named(gpu).block_shared_bytes);
    }
  }
}

}  // namespace kiln::test
