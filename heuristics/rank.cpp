// Ranks each group of a problem by its family's rule, and joins the results.
#include "heuristics/rank.h"

#include <algorithm>
#include <bit>

#include "heuristics/invariance.h"
#include "heuristics/rule.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/emit.h"
#include "jit/fusion/partition.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// Splits the reduced elements until there are a few blocks for each SM, while each still has work.
void rank_reduce(RankingContext& context) {
  const std::int64_t results =
      std::max<std::int64_t>(context.typical(element_count(context.fusion.destination(0)->shape)), 1);
  const std::int64_t reduced = context.typical(element_count(context.fusion.operands[0]->shape)) / results;
  const std::int64_t wanted = 8 * context.gpu.sm_count / std::max<std::int64_t>(results / 32, 1);
  const auto parts =
      std::clamp<std::uint64_t>(std::min(wanted, reduced / (results < 32 ? 4096 : 128)), 1, 1024);
  context.offer(Choice(engines::reduce, {{"parts", static_cast<int>(std::bit_floor(parts))}}));
  context.offer(Choice(engines::reduce));
}

void rank_group(RankingContext& context) {
  switch (context.fusion.kind) {
    case FusionKind::matmul: return rank_gemm(context);
    case FusionKind::reduce: return rank_reduce(context);
    case FusionKind::pointwise: return context.offer(Choice(engines::pointwise));
    case FusionKind::attention: return rank_attention(context);
    case FusionKind::attention_backward: return rank_attention_backward(context);
    case FusionKind::quantize: return context.offer(Choice(engines::quantize));
    case FusionKind::merge: return context.offer(Choice(engines::merge));
  }
}

// A grid never shrinks as a size grows.
bool keeps_to_cap(const Variant& variant, std::span<const SizeRange> sizes) {
  std::vector<std::int64_t> largest;
  for (const SizeRange& range : sizes) largest.push_back(range.most);
  return std::none_of(variant.limits.begin(), variant.limits.end(), [&](const Limit& limit) {
    return limit.what == capped_blocks && limit.value.evaluate(largest) > limit.most;
  });
}

// The rule's first choice at sizes that are the same for all buckets, with nothing split. They are middling
// ones, so that it suits few rows and many.
std::optional<Choice> standard_choice(const FusionGroup& fusion, const GpuProfile& gpu, Mode mode) {
  constexpr SizeRange middling{1, max_extent, 512};
  RankingContext context(fusion, gpu, std::vector(fusion.problem->size_count, middling), mode);
  rank_group(context);
  for (const std::string& name : context.ranking.plans) {
    Choice choice = unsplit(Choice::parse(name));
    if (context.fits(choice)) return choice;
  }
  return std::nullopt;
}

Ranking rank_within_constraints(const FusionGroup& fusion, const GpuProfile& gpu,
                                std::span<const SizeRange> sizes, Mode mode) {
  const Constraints& constraints = fusion.problem->constraints;
  RankingContext context(fusion, gpu, sizes, mode);
  // Only a depth has a bucket for 0 alone. There is nothing to add up in it, and few engines serve it.
  const bool is_invariant =
      constraints.batch_invariant &&
      std::none_of(sizes.begin(), sizes.end(), [](const SizeRange& range) { return range.most == 0; });
  if (is_invariant) context.standard = standard_choice(fusion, gpu, mode);
  rank_group(context);
  if (context.standard) context.offer(*context.standard);
  if (mode == Mode::best && fusion.kind == FusionKind::matmul && context.admits(engines::cublaslt))
    context.refuse(engines::cublaslt, "it has not been timed here; `kiln warm --tune` does that");
  if (is_invariant && !context.standard) context.ranking.plans.clear();
  if (context.ranking.plans.empty() && constraints.max_sms > 0) {
    context.ranking.refusals.push_back(
        {"any other engine", fmt::format("it cannot keep to {} SMs at these sizes", gpu.sm_count)});
  }
  return std::move(context.ranking);
}

}  // namespace

RankingContext::RankingContext(const FusionGroup& entrant, const GpuProfile& target,
                               std::span<const SizeRange> sizes, Mode chosen)
    : fusion(entrant), gpu(target), mode(chosen), sizes_(sizes.begin(), sizes.end()) {
  for (const SizeRange& range : sizes) {
    typical_.push_back(range.typical);
    least_.push_back(range.least);
  }
}

bool RankingContext::admits(const Engine& engine) {
  const Unsupported reason = engine.declines(fusion, gpu);
  if (reason) refuse(engine, *reason);
  return !reason;
}

void RankingContext::refuse(const Engine& engine, std::string reason) {
  ranking.refusals.push_back({std::string(engine.name), std::move(reason)});
}

bool RankingContext::fits(Choice& choice) const {
  if (choice.resolve_knobs(fusion, gpu)) return false;
  if (fusion.problem->constraints.max_sms == 0) return true;
  PlanBuilder plan(*fusion.problem, gpu, {});
  if (choice.emit(fusion, plan)) return false;
  return keeps_to_cap(plan.finish("").variant, sizes_);
}

void RankingContext::offer(Choice choice) {
  if (standard && !round_like(*standard, fusion, choice)) return;
  if (!fits(choice)) return;
  std::string name = choice.name();
  if (std::count(ranking.plans.begin(), ranking.plans.end(), name) == 0)
    ranking.plans.push_back(std::move(name));
}

Ranking rank_plans(const Problem& problem, const GpuProfile& gpu, std::span<const SizeRange> sizes,
                   Mode mode) {
  Ranking ranking;
  std::vector<std::vector<std::string>> candidates;
  const Partition parts = partition(problem);
  const GpuProfile allowed = within(gpu, problem.constraints);
  for (const FusionGroup& fusion : parts.groups) {
    Ranking own = rank_within_constraints(fusion, allowed, sizes, mode);
    ranking.refusals.insert(ranking.refusals.end(), own.refusals.begin(), own.refusals.end());
    candidates.push_back(std::move(own.plans));
  }

  // The nth plan takes the nth candidate of every group, or the last of one that has fewer.
  const auto [fewest, most] = std::minmax_element(
      candidates.begin(), candidates.end(), [](const auto& a, const auto& b) { return a.size() < b.size(); });
  for (std::size_t place = 0; !fewest->empty() && place < most->size(); ++place) {
    ranking.plans.push_back(
        join(candidates, "+", [&](const auto& names) { return names[std::min(place, names.size() - 1)]; }));
  }
  return ranking;
}

void check_cap(const Problem& problem, const GpuProfile& gpu, std::span<const SizeRange> sizes,
               std::string_view plan) {
  if (problem.constraints.max_sms == 0 || keeps_to_cap(emit_plan(problem, gpu, plan).variant, sizes)) return;
  fail(ErrorCode::unsupported, "plan {}: at these sizes it has more blocks than max_sms, which is {}",
       quote(plan), problem.constraints.max_sms);
}

void check_invariance(const Problem& problem, const GpuProfile& gpu, Mode mode, std::string_view plan) {
  if (!problem.constraints.batch_invariant) return;
  const std::vector<Choice> choices = parse_plan(emit_plan(problem, gpu, plan).variant.name);
  const Partition parts = partition(problem);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const auto standard = standard_choice(parts.groups[i], within(gpu, problem.constraints), mode);
    Choice conforming = choices[i];
    if (standard && round_like(*standard, parts.groups[i], conforming) &&
        conforming.name() == choices[i].name())
      continue;
    fail(ErrorCode::unsupported, "plan {}: the graph is batch invariant, and {} may round otherwise than {}",
         quote(plan), choices[i].name(), standard ? standard->name() : "the plans for other sizes");
  }
}

}  // namespace kiln
