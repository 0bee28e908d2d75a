// What a cap on SMs and batch invariance do to the ranking, in buckets far apart.
#include <doctest/doctest.h>

#include <set>

#include "api/session/request.h"
#include "heuristics/rank.h"
#include "jit/engines/emit.h"
#include "jit/engines/engine.h"
#include "test/support/constrained.h"
#include "test/support/rejection.h"

namespace kiln::test {
namespace {

// Visits each candidate of some buckets far apart, with the bucket's largest sizes.
void for_each_candidate(const Graph& graph, const GpuProfile& gpu,
                        const std::function<void(const EmittedPlan&, Values)>& visit) {
  const Request request(graph, "");
  const std::vector choices(request.bucketed().size(), std::vector<std::int64_t>{1, 100, 100000});
  for_each_combination(request, choices, std::vector<std::int64_t>(request.def().symbols.size()),
                       [&](Values at) {
                         const std::vector<SizeRange> ranges = request.ranges(request.bucket(at));
                         std::vector<std::int64_t> largest;
                         largest.reserve(ranges.size());
                         for (const SizeRange& range : ranges) largest.push_back(range.most);
                         const Partition parts = partition(request.problem());
                         const Ranking ranking = rank_plans(parts, gpu, ranges, Mode::best);
                         CHECK_FALSE(ranking.plans.empty());
                         for (const PlanSpec& plan : ranking.plans)
                           visit(emit_plan(parts, gpu, plan), largest);
                       });
}

std::set<int> values_of(const char* knob, const Graph& graph) {
  std::set<int> values;
  for_each_candidate(graph, gpu_named("h100"), [&](const EmittedPlan& plan, Values /*largest*/) {
    const Choice choice = Choice::parse(plan.variant.name);
    if (const Knob* entry = choice.engine().find_knob(knob)) values.insert(choice[*entry]);
  });
  return values;
}

}  // namespace

TEST_CASE("under a cap, no GEMM or attention has more blocks than SMs, and no kernel starts early") {
  const std::set<std::string> brief{"kiln_pointwise",        "kiln_merge",           "kiln_clear",
                                    "kiln_backward_prepare", "kiln_backward_finish", "kiln_reduce"};
  for (const auto& [gpu, cap] : {std::pair("h100", 1), {"h100", 20}, {"l40s", 20}}) {
    for (const Graph& graph :
         {projection({cap}), projection({cap}, DType::e4m3), projection({cap}, DType::f32),
          cached_attention({cap}), attention_gradients({cap})}) {
      std::int64_t most_blocks = 0;
      for_each_candidate(graph, gpu_named(gpu), [&](const EmittedPlan& plan, Values largest) {
        for (const Step& step : plan.variant.steps) {
          CHECK_FALSE(step.shape.dependent);
          if (brief.contains(plan.sources[step.kernel].entry)) continue;
          most_blocks = std::max(most_blocks, element_count(step.shape.grid).evaluate(largest));
        }
      });
      CHECK(most_blocks == cap);
    }
  }
}

TEST_CASE("under batch invariance, nothing is split, and all buckets walk the keys in the same blocks") {
  const Constraints invariant{.batch_invariant = true};
  CHECK(values_of("split", projection({})).size() > 1);
  CHECK(values_of("split", projection(invariant)) == std::set{1});
  CHECK(values_of("n", projection(invariant)).size() > 1);
  CHECK(values_of("n", cached_attention({})).size() > 1);
  CHECK(values_of("n", cached_attention(invariant)).size() == 1);
  CHECK(values_of("split", cached_attention(invariant)) == std::set{1});
}

TEST_CASE("a plan that is named must keep to the constraints too") {
  const GpuProfile& gpu = gpu_named("h100");
  const Request invariant(projection({.batch_invariant = true}), "");
  const auto check_bits = [&](const char* name) {
    const Partition parts = partition(invariant.problem());
    check_invariance(parts, gpu, Mode::own, resolve_plan(parts, gpu, name));
  };
  check_bits("hopper_split");
  for (const char* name : {"hopper_split[split=2]", "general_gemm"}) {
    check_rejects(ErrorCode::unsupported, "may round otherwise", [&] { check_bits(name); });
  }
  const Request capped(projection({.max_sms = 8}), "");
  for (const Request* request : {&invariant, &capped})
    check_rejects(ErrorCode::unsupported, "constraints",
                  [&] { emit_plan(request->problem(), gpu, "cublaslt"); });
  const auto check_blocks = [&](const char* name) {
    const Partition parts = partition(capped.problem());
    check_cap(parts, gpu, capped.ranges(0), resolve_plan(parts, gpu, name));
  };
  check_blocks("hopper_split[m=128]");
  check_rejects(ErrorCode::unsupported, "more blocks than max_sms",
                [&] { check_blocks("hopper_split[m=64]"); });
}

}  // namespace kiln::test
