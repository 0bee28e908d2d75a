// Ranks each fusion group of a problem by its family's rule, and joins the results.
#include "heuristics/rank.h"

#include <algorithm>
#include <bit>

#include "heuristics/rule.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/engines/emit.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/fusion/partition.h"
#include "jit/launch/vendor.h"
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
  context.offer(ReduceKnobs{.parts = static_cast<int>(std::bit_floor(parts))});
  context.offer(ReduceKnobs{});
}

// The engine's own choice, and for the tuner, fewer and more strips for each thread.
void rank_row(RankingContext& context) {
  context.offer(RowKnobs{});
  const std::optional<RowKnobs> usual = context.fitted(RowKnobs{});
  if (!usual) return;
  for (const int strips : {usual->strips / 2, usual->strips * 2}) context.offer(RowKnobs{.strips = strips});
}

void rank_group(RankingContext& context) {
  switch (context.fusion.kind) {
    case FusionKind::matmul: return rank_gemm(context);
    case FusionKind::reduce: return rank_reduce(context);
    case FusionKind::pointwise: return context.offer(PointwiseKnobs{});
    case FusionKind::row: return rank_row(context);
    case FusionKind::attention: return rank_attention(context);
    case FusionKind::attention_backward: return rank_attention_backward(context);
    case FusionKind::quantize: return context.offer(QuantizeKnobs{});
    case FusionKind::merge: return context.offer(MergeKnobs{});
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

const Engine& arithmetic_of(const Engine& engine) {
  return engine.rounds_like != nullptr ? *engine.rounds_like : engine;
}

// For batch invariance: gives the knobs of `choice` that decide its rounding the standard's values. Returns
// false if no setting would make it round as the standard does.
bool round_like(const Choice& standard, Choice& choice) {
  const Engine& theirs = standard.engine();
  const Engine& ours = choice.engine();
  if (&arithmetic_of(ours) != &arithmetic_of(theirs)) return false;
  // A knob that an engine lacks is at its default, as far as the other engine can tell.
  for (const Knob& entry : theirs.knobs) {
    const bool is_unmatched = entry.effect != keeps_bits && ours.find_knob(entry.name) == nullptr;
    if (is_unmatched && standard[entry] != theirs.defaults->*entry.field) return false;
  }
  for (const Knob& entry : ours.knobs) {
    if (entry.effect == keeps_bits) continue;
    const Knob* counterpart = theirs.find_knob(entry.name);
    choice[entry] = counterpart != nullptr ? standard[*counterpart] : ours.defaults->*entry.field;
    if (!entry.range.contains(choice[entry])) return false;
  }
  return true;
}

// The rule's first choice at sizes that are the same for all buckets, with nothing split. They are middling
// ones, so that it suits few rows and many.
std::optional<Choice> standard_choice(const FusionGroup& fusion, const GpuProfile& gpu, Mode mode) {
  constexpr SizeRange middling{1, max_extent, 512};
  RankingContext context(fusion, gpu, std::vector(fusion.problem->size_count, middling), mode);
  rank_group(context);
  for (Choice& choice : context.candidates) {
    for (const Knob& entry : choice.engine().knobs) {
      if (entry.effect == splits_sum) choice[entry] = 1;
    }
    if (context.fits(choice)) return choice;
  }
  return std::nullopt;
}

void consider_vendors(RankingContext& context) {
  for (const Engine* engine : all_engines()) {
    if (engine->vendor == nullptr || engine->capability.kind != context.fusion.kind ||
        !context.admits(*engine))
      continue;
    const std::optional<Choice> leader =
        context.gpu.is_measured() ? std::nullopt
                                  : engine->leading_choice(context.fusion, context.gpu, context.typical());
    if (!leader) {
      context.refuse(*engine, "it has not been timed here; `kiln warm --tune` does that");
      continue;
    }
    context.leaders.push_back(*leader);
    context.refusals.push_back(
        {std::string(own_kernels), fmt::format("Kiln's kernels have never been timed on {}, so {} leads "
                                               "where it is installed; `kiln warm --tune` times both",
                                               arch_name(context.gpu.arch), engine->vendor->title)});
  }
}

RankingContext rank_within_constraints(const FusionGroup& fusion, const GpuProfile& gpu,
                                       std::span<const SizeRange> sizes, Mode mode) {
  const Constraints& constraints = fusion.problem->constraints;
  RankingContext context(fusion, gpu, sizes, mode);
  // Only K has a bucket for 0 alone. There is nothing to add up in it, and few engines serve it.
  const bool is_invariant =
      constraints.batch_invariant &&
      std::none_of(sizes.begin(), sizes.end(), [](const SizeRange& range) { return range.most == 0; });
  if (is_invariant) context.standard = standard_choice(fusion, gpu, mode);
  rank_group(context);
  if (context.standard) context.offer(*context.standard);
  if (mode == Mode::best) consider_vendors(context);
  if (!context.unproven.empty()) {
    context.refuse(
        context.unproven.front().engine(),
        "it has run only in a simulator; `kiln warm --tune` checks it on this GPU, and then times it");
  }
  if (is_invariant && !context.standard) context.candidates.clear();
  if (context.candidates.empty() && constraints.max_sms > 0) {
    context.refusals.push_back(
        {"any other engine", fmt::format("it cannot keep to {} SMs at these sizes", gpu.sm_count)});
  }
  return context;
}

}  // namespace

std::vector<PlanSpec> with_rivals(const PlanSpec& plan, const std::vector<std::vector<Choice>>& rivals) {
  std::vector<PlanSpec> plans;
  for (std::size_t group = 0; group < rivals.size(); ++group) {
    if (plans.size() < rivals[group].size()) plans.resize(rivals[group].size(), plan);
    for (std::size_t place = 0; place < rivals[group].size(); ++place) {
      plans[place].choices[group] = rivals[group][place];
      std::erase_if(plans[place].pieces, [&](const auto& piece) { return piece.group == group; });
    }
  }
  return plans;
}

RankingContext::RankingContext(const FusionGroup& subject, const GpuProfile& target,
                               std::span<const SizeRange> sizes, Mode chosen)
    : fusion(subject), gpu(target), mode(chosen), sizes_(sizes.begin(), sizes.end()) {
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
  refusals.push_back({std::string(engine.name), std::move(reason)});
}

bool RankingContext::fits(Choice& choice) const {
  if (choice.resolve_knobs(fusion, gpu)) return false;
  if (fusion.problem->constraints.max_sms == 0) return true;
  PlanBuilder plan(*fusion.problem, gpu, {});
  if (choice.emit(fusion, plan)) return false;
  return keeps_to_cap(plan.finish("").variant, sizes_);
}

void RankingContext::offer(Choice choice) {
  if (standard && !round_like(*standard, choice)) return;
  if (!fits(choice)) return;
  std::vector<Choice>& list = choice.engine().is_unproven ? unproven : candidates;
  if (std::count(list.begin(), list.end(), choice) == 0) list.push_back(std::move(choice));
}

std::string Ranking::joined_refusals() const {
  return join(refusals, "; ", [](const Refusal& refusal) { return refusal.engine + ": " + refusal.reason; });
}

Ranking rank_plans(const Partition& parts, const GpuProfile& gpu, std::span<const SizeRange> sizes,
                   Mode mode) {
  Ranking ranking;
  std::vector<std::vector<Choice>> candidates, unproven, leaders;
  std::vector<std::map<std::int64_t, std::vector<Choice>>> pieces;
  for (const FusionGroup& fusion : parts.groups) {
    const GpuProfile allowed = within(gpu, fusion.problem->constraints);
    RankingContext own = rank_within_constraints(fusion, allowed, sizes, mode);
    ranking.refusals.insert(ranking.refusals.end(), own.refusals.begin(), own.refusals.end());
    candidates.push_back(std::move(own.candidates));
    unproven.push_back(std::move(own.unproven));
    leaders.push_back(std::move(own.leaders));
    pieces.push_back(std::move(own.pieces));
  }

  // The nth plan takes the nth candidate of every fusion group and piece, or the last of one that has fewer.
  const auto [fewest, most] = std::minmax_element(
      candidates.begin(), candidates.end(), [](const auto& a, const auto& b) { return a.size() < b.size(); });
  ranking.plans.resize(fewest->empty() ? 0 : most->size());
  for (std::size_t place = 0; place < ranking.plans.size(); ++place) {
    const auto nth = [&](const std::vector<Choice>& list) { return list[std::min(place, list.size() - 1)]; };
    PlanSpec& plan = ranking.plans[place];
    for (std::size_t group = 0; group < candidates.size(); ++group) {
      plan.choices.push_back(nth(candidates[group]));
      // A plan that stands in for the others when they fail must not share their kernels.
      if (plan.choices.back().as<GeneralGemmKnobs>()) continue;
      for (const auto& [rows, list] : pieces[group]) plan.pieces.push_back({group, rows, nth(list)});
    }
  }
  if (ranking.plans.empty()) return ranking;
  ranking.unproven = with_rivals(ranking.plans.front(), unproven);
  const std::vector<PlanSpec> led = with_rivals(ranking.plans.front(), leaders);
  ranking.plans.insert(ranking.plans.begin(), led.begin(), led.end());
  return ranking;
}

void check_cap(const Partition& parts, const GpuProfile& gpu, std::span<const SizeRange> sizes,
               const PlanSpec& plan) {
  const int max_sms = parts.groups.at(0).problem->constraints.max_sms;
  if (max_sms == 0 || keeps_to_cap(emit_plan(parts, gpu, plan).variant, sizes)) return;
  fail(ErrorCode::unsupported, "plan {}: at these sizes it has more blocks than max_sms, which is {}",
       quote(plan.name()), max_sms);
}

void check_invariance(const Partition& parts, const GpuProfile& gpu, Mode mode, const PlanSpec& plan) {
  const Constraints& constraints = parts.groups.at(0).problem->constraints;
  if (!constraints.batch_invariant) return;
  for (auto fusion = parts.groups.begin(); const Choice& choice : plan.choices) {
    const auto standard = standard_choice(*fusion++, within(gpu, constraints), mode);
    Choice conforming = choice;
    if (standard && round_like(*standard, conforming) && conforming == choice) continue;
    fail(ErrorCode::unsupported, "plan {}: the graph is batch invariant, and {} may round otherwise than {}",
         quote(plan.name()), choice.name(), standard ? standard->name() : "the plans for other sizes");
  }
}

}  // namespace kiln
