// The order in which a bucket's plans are tried: a pin's, then by stored timings, and then by the rule.
#pragma once

#include <string>

#include "api/session/request.h"
#include "api/session/session_state.h"
#include "heuristics/rank.h"

namespace kiln {

// The pin's plan, named in full. Throws Error if it no longer serves the bucket within the graph's
// constraints.
std::string pinned_choice(const Pin& pin, const Request& request, BucketId bucket, const GpuProfile& gpu,
                          Mode mode);

// It opens NVRTC only if the bucket has timings, and cuBLASLt only if one of them is the library's and the
// mode is `best`.
Ranking rank_with_timings(SessionState& session, const Request& request, BucketId bucket,
                          const GpuProfile& gpu);

// What a timing of this plan is filed under, with no compile. Throws Error if the plan does not serve the
// problem, or NVRTC is missing.
Key candidate_key(const Problem& problem, const GpuProfile& gpu, const std::string& plan);

}  // namespace kiln
