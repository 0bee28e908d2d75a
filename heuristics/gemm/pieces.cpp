// Chooses a small set of kernels for all of a GEMM's buckets, and gives each run of rows the best of them.
#include "heuristics/gemm/pieces.h"

#include <algorithm>
#include <cmath>

#include "heuristics/buckets.h"

namespace kiln {
namespace {

// Each kernel costs a compile and a load, and each piece a few nanoseconds at every launch.
constexpr std::size_t most_kernels = 24, most_pieces = 3;
constexpr std::int64_t least_rows = 64, most_rows = 8192;
// About the error of the estimates.
constexpr double least_gain = 1.035;

// The rows from the run before it up to `rows` take the same time.
struct Run {
  std::int64_t rows;
  double weight;  // users' sizes are spread evenly on a logarithmic scale
  Shortlist estimates;
};

double time_of(const Run& run, const Choice& choice) {
  const auto found = std::find_if(run.estimates.begin(), run.estimates.end(),
                                  [&](const auto& entry) { return entry.second == choice; });
  return found != run.estimates.end() ? found->first : HUGE_VAL;
}

const Shortlist::value_type* best_among(const Run& run, const std::vector<Choice>& kernels) {
  for (const auto& entry : run.estimates) {
    if (std::count(kernels.begin(), kernels.end(), entry.second) > 0) return &entry;
  }
  return nullptr;
}

std::vector<Run> list_runs(const EstimateAt& estimate) {
  std::vector<Run> runs;
  for (std::int64_t before = least_rows; before < most_rows; before = runs.back().rows) {
    const std::int64_t rows = before + (before < 256 ? 16 : before < 1024 ? 64 : before < 4096 ? 128 : 256);
    runs.push_back({rows, std::log(static_cast<double>(rows) / static_cast<double>(before)), estimate(rows)});
  }
  return runs;
}

// Each bucket's own first choice, and then, greedily, whichever kernel saves most.
std::vector<Choice> choose_kernels(const std::vector<Run>& runs, std::span<const std::int64_t> bounds,
                                   const EstimateAt& estimate) {
  std::vector<Choice> kernels;
  for (const std::int64_t bound : bounds.first(bounds.size() - 1)) {
    const Shortlist list = estimate(bound);
    if (!list.empty() && std::count(kernels.begin(), kernels.end(), list.begin()->second) == 0)
      kernels.push_back(list.begin()->second);
  }
  while (kernels.size() < most_kernels) {
    std::vector<double> times;
    for (const Run& run : runs) {
      const auto* best = best_among(run, kernels);
      times.push_back(best != nullptr ? best->first : HUGE_VAL);
    }
    std::pair<double, const Choice*> winner{0, nullptr};
    for (std::size_t proposer = 0; proposer < runs.size(); ++proposer) {
      const Shortlist& list = runs[proposer].estimates;
      if (list.empty() || list.begin()->first * least_gain > times[proposer]) continue;
      double saving = 0;
      for (std::size_t i = 0; i < runs.size(); ++i) {
        if (const double time = time_of(runs[i], list.begin()->second); time < times[i])
          saving += runs[i].weight * (1 - time / times[i]);
      }
      if (saving > winner.first) winner = {saving, &list.begin()->second};
    }
    if (winner.second == nullptr) break;
    kernels.push_back(*winner.second);
  }
  return kernels;
}

}  // namespace

void offer_pieces(RankingContext& context, int size, const EstimateAt& estimate) {
  const SizeRange& bucket = context.range(size);
  if (context.candidates.empty() || bucket.least <= least_rows || bucket.most > most_rows) return;
  const std::vector<Run> runs = list_runs(estimate);
  const std::vector<Choice> kernels =
      choose_kernels(runs, Buckets(*context.fusion.problem).bounds(size), estimate);

  // From the last row down, the kernel changes where another gains enough.
  for (double gain = least_gain;
       context.pieces.empty() ? gain == least_gain : context.pieces.size() > most_pieces;
       gain *= least_gain) {
    context.pieces.clear();
    const Choice* current = &context.candidates.front();
    for (auto run = runs.rbegin(); run != runs.rend() && run->rows >= bucket.least; ++run) {
      const auto* best = run->rows < bucket.most ? best_among(*run, kernels) : nullptr;
      if (best == nullptr || best->first * gain > std::min(time_of(*run, *current), 2 * best->first))
        continue;
      current = &best->second;
      std::vector<Choice>& list = context.pieces[run->rows] = {*current};
      for (auto other = run->estimates.begin();
           other != run->estimates.end() && list.size() < context.candidates.size(); ++other) {
        if (other->second != *current) list.push_back(other->second);
      }
    }
  }
}

}  // namespace kiln
