// Ranks each group of a problem by its family's rule, and joins the results.
#include "heuristics/rank.h"

#include <algorithm>
#include <bit>

#include "heuristics/family.h"
#include "jit/engines/partition.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

// Splits the reduced elements until there are a few blocks for each SM, while each still has work.
void rank_reduce(Contest& contest) {
  const std::int64_t results =
      std::max<std::int64_t>(contest.typical(element_count(contest.group.destination(0)->shape)), 1);
  const std::int64_t reduced = contest.typical(element_count(contest.group.operands[0]->shape)) / results;
  const std::int64_t wanted = 8 * contest.gpu.sm_count / std::max<std::int64_t>(results / 32, 1);
  const auto parts =
      std::clamp<std::uint64_t>(std::min(wanted, reduced / (results < 32 ? 4096 : 128)), 1, 1024);
  contest.offer(Choice(engines::reduce, {{"parts", static_cast<int>(std::bit_floor(parts))}}));
  contest.offer(Choice(engines::reduce));
}

void rank_group(Contest& contest) {
  switch (contest.group.kind) {
    case GroupKind::matmul: return rank_gemm(contest);
    case GroupKind::reduce: return rank_reduce(contest);
    case GroupKind::pointwise: return contest.offer(Choice(engines::pointwise));
    case GroupKind::attention: return rank_attention(contest);
    case GroupKind::attention_backward: return rank_attention_backward(contest);
    case GroupKind::quantize: return contest.offer(Choice(engines::quantize));
    case GroupKind::merge: return contest.offer(Choice(engines::merge));
  }
}

}  // namespace

Contest::Contest(const Group& entrant, const GpuProfile& target, std::span<const SizeRange> sizes,
                 Mode chosen)
    : group(entrant), gpu(target), mode(chosen) {
  for (const SizeRange& range : sizes) {
    typical_.push_back(range.typical);
    least_.push_back(range.least);
  }
}

bool Contest::admits(const Engine& engine) {
  const Objection objection = engine.declines(group, gpu);
  if (objection) refuse(engine, *objection);
  return !objection;
}

void Contest::refuse(const Engine& engine, std::string reason) {
  ranking.refusals.push_back({std::string(engine.name), std::move(reason)});
}

void Contest::offer(Choice choice) {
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
  for (const Group& group : parts.groups) {
    Contest contest(group, gpu, sizes, mode);
    rank_group(contest);
    ranking.refusals.insert(ranking.refusals.end(), contest.ranking.refusals.begin(),
                            contest.ranking.refusals.end());
    candidates.push_back(std::move(contest.ranking.plans));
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

}  // namespace kiln
