// Orders plans by their timings.
#include "heuristics/timings.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace kiln {
namespace {

// Timings of one plan differ by nearly this much, and each further kernel costs a compile and a load.
constexpr double least_gain = 0.01;

std::vector<Measured> deciding_timings(const PlanSpec& favourite, std::span<const Measured> timings) {
  for (auto latest = timings.rbegin(); latest != timings.rend(); ++latest) {
    std::vector<Measured> rivals(timings.begin(), timings.end());
    std::erase_if(rivals, [&](const Measured& timing) { return timing.sizes != latest->sizes; });
    const auto is_favourite = [&](const Measured& timing) { return timing.plan == favourite; };
    if (rivals.size() > 1 && std::any_of(rivals.begin(), rivals.end(), is_favourite)) return rivals;
  }
  return {};
}

}  // namespace

std::vector<PlanSpec> order_by_timings(std::vector<PlanSpec> ranked, std::span<const Measured> timings) {
  if (ranked.empty()) return ranked;
  std::vector<Measured> rivals = deciding_timings(ranked.front(), timings);
  // Ties go by the rule and then by name, so that every process makes the same choice.
  const auto merit = [&](const Measured& timing) {
    return std::tuple(timing.time_us * (timing.plan == ranked.front() ? 1 - least_gain : 1),
                      std::find(ranked.begin(), ranked.end(), timing.plan), timing.plan.name());
  };
  std::sort(rivals.begin(), rivals.end(), [&](const auto& a, const auto& b) { return merit(a) < merit(b); });

  std::vector<PlanSpec> order;
  for (const Measured& timing : rivals) {
    order.push_back(timing.plan);
    std::erase(ranked, timing.plan);
  }
  order.insert(order.end(), ranked.begin(), ranked.end());
  for (const Measured& timing : timings) {
    if (std::isinf(timing.time_us)) std::erase(order, timing.plan);
  }
  return order;
}

}  // namespace kiln
