// What follows from records: identities, summaries, and which timings are whose.
#include "cache/format/records.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "cache/format/variant_text.h"
#include "jit/support/format.h"

namespace kiln {

Key candidate_key(const PlanRecord& plan) {
  Variant launches;
  launches.steps = plan.variant.steps;
  return hash_fields({"candidate", encode_variant(launches),
                      join(plan.kernels, ",", [](const Kernel& kernel) { return kernel.key.hex(); })});
}

Key Pin::key() const { return hash_fields({"pin", graph, gpu, sizes, plan}); }

bool Timing::repeats(const Timing& other) const {
  return candidate == other.candidate && gpu == other.gpu && sizes == other.sizes;
}

bool Timing::lies_in(std::string_view gpu_name, std::string_view bounds) const {
  const std::vector<std::string_view> ranges = items_of(bounds);
  const std::vector<std::int64_t> values = parse_sizes(sizes);
  return gpu == gpu_name && ranges.size() <= values.size() &&
         std::equal(ranges.begin(), ranges.end(), values.begin(), in_range);
}

void PlanSummary::take_times(const std::vector<Timing>& timings) {
  const auto own = std::find_if(timings.rbegin(), timings.rend(), [&](auto& each) {
    return each.candidate == candidate && each.lies_in(gpu, bounds);
  });
  if (own == timings.rend() || std::isinf(own->time_us)) return;
  time_us = own->time_us;
  timed_sizes = own->sizes;
  runner_up_us.reset();
  // An earlier timing under the same name is of an earlier build.
  std::set<std::string_view> seen{plan};
  for (auto other = timings.rbegin(); other != timings.rend(); ++other) {
    if (other->gpu != gpu || other->sizes != timed_sizes || !seen.insert(other->plan).second) continue;
    if (other->time_us < runner_up_us.value_or(HUGE_VAL)) runner_up_us = other->time_us;
  }
}

PlanSummary summarize(const PlanRecord& plan, const Key& candidate) {
  PlanSummary summary{plan.key,   plan.problem, candidate,   plan.build, plan.name, plan.variant.name,
                      plan.sizes, plan.gpu,     plan.bounds, plan.pin,   plan.graph};
  for (const Step& step : plan.variant.steps) {
    if (step.vendor != nullptr) continue;
    const Kernel& kernel = plan.kernels[step.kernel];
    summary.kernels.push_back({kernel.key, std::ssize(kernel.cubin), kernel.registers, kernel.spill_bytes,
                               step.shape.shared_bytes});
  }
  return summary;
}

std::vector<std::string_view> items_of(std::string_view list) {
  llvm::SmallVector<llvm::StringRef> items;
  llvm::StringRef(list).split(items, ',', -1, /*KeepEmpty=*/false);
  return {items.begin(), items.end()};
}

std::vector<std::int64_t> parse_sizes(std::string_view sizes) {
  std::vector<std::int64_t> values;
  for (const llvm::StringRef item : items_of(sizes)) item.getAsInteger(10, values.emplace_back(-1));
  return values;
}

bool in_range(std::string_view range, std::int64_t value) {
  const auto [first, last] = llvm::StringRef(range).split("..");
  std::int64_t bound = 0;
  if (first.getAsInteger(10, bound) || value < bound) return false;
  if (first.size() == range.size()) return value == bound;
  return last.empty() || (!last.getAsInteger(10, bound) && value <= bound);
}

}  // namespace kiln
