// What the ranking rule of each family of ops is given, and how it answers.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "heuristics/rank.h"
#include "jit/engines/engine.h"

namespace kiln {

// Gathers the candidates for one fusion group.
class RankingContext {
 public:
  RankingContext(const FusionGroup& subject, const GpuProfile& target, std::span<const SizeRange> sizes,
                 Mode chosen);

  // An extent at the bucket's typical sizes, and at its least.
  std::int64_t typical(const Expr& extent) const { return extent.evaluate(typical_); }
  std::span<const std::int64_t> typical() const { return typical_; }
  std::int64_t least(const Expr& extent) const { return extent.evaluate(least_); }
  // At the typical sizes, but for one of them.
  std::int64_t with_size(const Expr& extent, int size, std::int64_t value) const {
    std::vector<std::int64_t> values = typical_;
    values[size] = value;
    return extent.evaluate(values);
  }
  const SizeRange& range(int size) const { return sizes_[size]; }

  // Whether an engine takes the fusion group. If not, its reason is kept.
  bool admits(const Engine& engine);
  void refuse(const Engine& engine, std::string reason);

  // Resolves the knobs, and says whether they fit the fusion group, the GPU and any cap on SMs.
  bool fits(Choice& choice) const;
  // The resolved knobs, if they fit.
  template <class EngineKnobs>
  std::optional<EngineKnobs> fitted(const EngineKnobs& knobs) const {
    Choice choice = knobs;
    return fits(choice) ? choice.as<EngineKnobs>() : std::nullopt;
  }
  // Adds a candidate, after those so far, if it fits and is new. Under batch invariance it is first made to
  // round as the other buckets do, and is dropped if it cannot.
  void offer(Choice choice);

  const FusionGroup& fusion;
  const GpuProfile& gpu;
  const Mode mode;
  std::vector<Choice> candidates;  // best first
  std::vector<Choice> unproven;    // those of engines that only the tuner may pick
  std::vector<Choice> leaders;     // those of vendors, which come before all others
  // By their most rows: the candidates, best first, for the parts of the bucket that other kernels suit
  // better.
  std::map<std::int64_t, std::vector<Choice>> pieces;
  std::vector<Refusal> refusals;
  std::optional<Choice> standard;  // under batch invariance: the plan whose bits all must give

 private:
  std::vector<SizeRange> sizes_;
  std::vector<std::int64_t> typical_;
  std::vector<std::int64_t> least_;
};

// Choices by their estimated cost. Those of equal cost keep the order in which they came.
using Shortlist = std::multimap<double, Choice>;

inline void offer_cheapest(RankingContext& context, const Shortlist& list, std::size_t most = SIZE_MAX) {
  for (auto entry = list.begin(); entry != list.end() && most > 0; ++entry, --most)
    context.offer(entry->second);
}

void rank_gemm(RankingContext& context);

void rank_attention(RankingContext& context);
void rank_attention_backward(RankingContext& context);

}  // namespace kiln
