// What follows from records: identities, summaries, and which timings are whose.
#include "cache/records.h"

#include <llvm/ADT/StringRef.h>

#include "cache/variant_text.h"
#include "jit/support/format.h"

namespace kiln {

Key candidate_key(const PlanRecord& plan) {
  Variant launches;
  launches.steps = plan.variant.steps;
  return hash_fields({"candidate", encode_variant(launches),
                      join(plan.kernels, ",", [](const Kernel& kernel) { return kernel.key.hex(); })});
}

Key Pin::key() const { return hash_fields({"pin", graph, gpu, sizes, plan}); }

bool PlanSummary::is_timed_by(const Timing& timing) const {
  if (timing.candidate != candidate || timing.gpu != gpu) return false;
  llvm::StringRef values = timing.sizes;
  for (llvm::StringRef ranges = bounds; !ranges.empty(); ranges = ranges.split(',').second) {
    std::int64_t value = 0;
    if (values.split(',').first.getAsInteger(10, value) || !in_range(ranges.split(',').first, value))
      return false;
    values = values.split(',').second;
  }
  return true;
}

PlanSummary summarize(const PlanRecord& plan) {
  PlanSummary summary{plan.key,   plan.problem, candidate_key(plan), plan.build, plan.name, plan.variant.name,
                      plan.sizes, plan.gpu,     plan.bounds,         plan.pin};
  for (const Step& step : plan.variant.steps) {
    const Kernel& kernel = plan.kernels[step.kernel];
    summary.kernels.push_back({kernel.key, std::ssize(kernel.cubin), kernel.registers, kernel.spill_bytes,
                               step.shape.shared_bytes});
  }
  return summary;
}

bool in_range(std::string_view range, std::int64_t value) {
  const auto [first, last] = llvm::StringRef(range).split("..");
  std::int64_t bound = 0;
  if (first.getAsInteger(10, bound) || value < bound) return false;
  if (first.size() == range.size()) return value == bound;
  return last.empty() || (!last.getAsInteger(10, bound) && value <= bound);
}

}  // namespace kiln
