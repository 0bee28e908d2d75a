// The identity of a candidate.
#include "cache/records.h"

#include "cache/variant_text.h"
#include "jit/support/format.h"

namespace kiln {

Key candidate_key(const PlanRecord& plan) {
  Variant launches;
  launches.steps = plan.variant.steps;
  return hash_fields({"candidate", encode_variant(launches),
                      join(plan.kernels, ",", [](const Kernel& kernel) { return kernel.key.hex(); })});
}

}  // namespace kiln
