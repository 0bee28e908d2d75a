// Lets measurements overrule the ranking rule. The session hands it the timings of one bucket.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "jit/engines/emit.h"

namespace kiln {

struct Measured {
  PlanSpec plan;
  std::string sizes;  // only times at the same sizes can be compared
  double time_us;     // infinite for a plan that must not be used
};

// `ranked` is the rule's order, and `timings` come oldest first. The timed plans lead, fastest first, and
// the others follow in the rule's order. Only the latest sizes count at which the rule's first choice and
// another plan were both timed: no plan wins but by beating that one by 1%. A plan that was ruled out at any
// sizes is dropped.
std::vector<PlanSpec> order_by_timings(std::vector<PlanSpec> ranked, std::span<const Measured> timings);

}  // namespace kiln
