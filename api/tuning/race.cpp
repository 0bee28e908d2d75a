// Checks and times candidates on scratch memory.
#include <cmath>

#include "api/harness/trial.h"
#include "api/tuning/tune.h"

namespace kiln::tuning {

std::vector<Outcome> race_on_gpu(const Race& race) {
  // The rule plans for full sequences too, and one short draw would decide a small batch.
  Trial trial(race.plans.front().graph(), race.dims, {.full_sequences = true});
  std::vector<Plan> compared = race.plans;
  if (race.proven) compared.insert(compared.begin(), *race.proven);
  // The reference takes far more time and memory, so it only settles disputes.
  const bool is_disputed = !trial.agree(compared);

  std::vector<Outcome> outcomes;
  std::vector<Plan> right;
  for (const Plan& plan : race.plans) {
    const Verdict verdict = is_disputed ? trial.check(plan) : Verdict{.passed = true};
    outcomes.push_back({verdict.passed ? 0 : HUGE_VAL, verdict.message});
    if (verdict.passed) right.push_back(plan);
  }
  if (right.empty()) return outcomes;
  const std::vector<double> times = trial.time(right, race.budget_ms / static_cast<double>(right.size()));
  for (auto time = times.begin(); Outcome & outcome : outcomes) {
    if (std::isfinite(outcome.time_us)) outcome.time_us = *time++;
  }
  return outcomes;
}

}  // namespace kiln::tuning
