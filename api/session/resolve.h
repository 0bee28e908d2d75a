// Finds the plan for one bucket: in memory, then in the store, and otherwise by ranking and building it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include "api/session/request.h"
#include "api/session/session.h"
#include "heuristics/rank.h"

namespace kiln {

// The pin's plan. Throws Error if it no longer serves the bucket within the graph's
// constraints.
PlanSpec pinned_choice(const Pin& pin, const Partition& parts, std::span<const SizeRange> sizes,
                       const GpuProfile& gpu, Mode mode);

// It opens NVRTC only if the bucket has timings, and a vendor's library only if one of them is its own and
// the mode is `best`.
Ranking rank_with_timings(SessionState& session, const Request& request, const Partition& parts,
                          BucketId bucket, const GpuProfile& gpu, Mode mode);

// What a timing of this plan is filed under, with no compile. Throws Error if the plan does not serve the
// problem, or NVRTC is missing.
Key candidate_key(const Partition& parts, const GpuProfile& gpu, const PlanSpec& plan);

struct Need {
  // The plan must load on this device.
  std::optional<int> device = {};
  // The store must hold this very plan afterwards; otherwise it throws Error (storage).
  bool stored = false;
  // A cached plan will do only if it is still the first choice. Otherwise that one replaces it.
  bool reconsidered = false;
  // In the mode best: the plan that serves where a vendor's library is missing.
  bool without_vendors = false;
};

struct Resolution {
  // What the record answers, and must be bound by: the request itself, or its form without constants.
  std::shared_ptr<const Request> request;
  std::shared_ptr<const PlanRecord> record;
  bool built = false;
  int compiled = 0;  // kernels
};

Resolution resolve(SessionState& session, const std::shared_ptr<const Request>& request, Values symbols,
                   const Need& need);

// The plan that this pin names, whether or not the pin is stored. Throws Error if it does not build.
Resolution resolve_as(const ParsedPin& pin, SessionState& session,
                      const std::shared_ptr<const Request>& request, Values symbols, const Need& need);

}  // namespace kiln
