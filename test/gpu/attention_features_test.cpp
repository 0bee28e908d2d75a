// Attention's functions, dropout, padding and features of serving, in both passes, against the reference.
#include <doctest/doctest.h>

#include <tuple>

#include "jit/launch/machine.h"
#include "test/gpu/draws.h"
#include "test/support/backward_case.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

// The sizes are small enough for the simulator.
struct FeatureDraws : Draws {
  template <class Case>
  void draw_common(Case& one, bool is_dense) {
    one.batch = up_to(3);
    one.queries = pick(1, up_to(8), up_to(100), up_to(300));
    one.keys = pick(one.queries, up_to(100), up_to(400), 8 * up_to(50));
    one.kv_heads = up_to(2);
    one.heads = one.kv_heads * pick(1, 1, 2, 3);
    one.lengths = one_in(3);
    one.sinks = one_in(6);
    one.options = options();
    const auto maybe = [&](int kinds) { return one_in(2) ? 0 : up_to(kinds); };
    do {
      one.scores = {one_in(4),
                    one_in(3),
                    static_cast<ScoreCase::Bias>(maybe(ScoreCase::of_each_key)),
                    static_cast<ScoreCase::Mask>(maybe(ScoreCase::stripes_by_head)),
                    static_cast<ScoreCase::Function>(maybe(ScoreCase::curved)),
                    one_in(3) ? 0.25 : 0};
    } while (!is_dense && one.scores.has_tensors_of_tokens());
  }

  Graph forward() {
    AttentionCase one{.dtype = pick(DType::bf16, DType::bf16, DType::f16, DType::e4m3),
                      .result = pick(DType::bf16, DType::f32),
                      .amax = false};
    one.packed_q = one_in(4);
    one.page_size = one_in(4) ? pick(1, 16, 64, up_to(50)) : 0;
    one.packed_kv = one.packed_q && one.page_size == 0 && !one_in(4);
    draw_common(one, !one.packed_q && one.page_size == 0);
    if (one.page_size > 0) one.pages = one.batch * (one.keys / one.page_size + 2);
    one.fp8_cache = one.dtype != DType::e4m3 && one_in(5);
    const bool has_fp8 = one.fp8_cache || one.dtype == DType::e4m3;
    one.scales_by_head = has_fp8 && one_in(2);
    if (has_fp8) one.scores.dropout = 0;
    std::tie(one.qk_size, one.v_size) = head_sizes(has_fp8 ? 16 : 8);
    if (one.dtype != DType::e4m3 && one_in(6)) {
      std::tie(one.qk_size, one.v_size, one.qv) =
          pick(std::tuple{64, 512, true}, std::tuple{576, 512, false}, std::tuple{512, 512, false},
               std::tuple{32, 128, true});
      one.queries = up_to(20);
    }
    return one.graph();
  }

  Graph backward() {
    BackwardCase one{.dtype = pick(DType::bf16, DType::f16),
                     .wide_results = one_in(4),
                     .packed = one_in(4),
                     .deterministic = one_in(3)};
    draw_common(one, !one.packed);
    std::tie(one.qk_size, one.v_size) = head_sizes(8);
    if (one_in(8)) one.only_output = one.scores.bias != ScoreCase::no_bias ? 4 : up_to(3) - 1;
    return one.graph();
  }
};

}  // namespace

TEST_SUITE("attention features" * needs_gpu()) {
  TEST_CASE("seeded combinations of functions, padding and serving are right") {
    const GpuProfile present = has_gpu() ? system_machine().profile(0) : gpu_named("h100");
    FeatureDraws draws{{std::mt19937(number_in("KILN_SWEEP_SEED", 1))}};
    std::vector<KernelCase> cases;
    while (std::ssize(cases) < number_in("KILN_SWEEP_DRAWS", 500)) {
      const Graph graph = draws.one_in(2) ? draws.forward() : draws.backward();
      // A third take the plans of the GPU with the least shared memory.
      const std::string gpu = draws.one_in(3) || !present.has(Feature::wgmma) ? "l40s" : "h100";
      if (!present.has(Feature::fp8_mma) && graph.name().starts_with("e4m3")) continue;
      const std::vector<std::string> plans = ranked_plans(graph, gpu);
      REQUIRE_MESSAGE(!plans.empty(), graph.name(), " on ", gpu);
      const std::string& plan = plans[draws.one_in(2) ? 0 : draws.random() % plans.size()];
      // On Blackwell, its own engines take all that they can.
      const std::vector<std::string> own = unproven_plans(graph, present.description());
      cases.push_back({graph,
                       own.empty() ? plan : own[cases.size() % own.size()],
                       {.p_in_f16 = plan.starts_with("hopper")}});
    }
    check_on_gpu(cases);
  }
}

}  // namespace kiln::test
