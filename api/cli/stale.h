// What it takes to rebuild the plans that other builds of Kiln left in the cache.
#pragma once

#include "api/model/workload.h"
#include "kiln/session.h"

namespace kiln::cli {

// The graph of each stale plan for the session's GPU, with the sizes that the plan served.
model::Workload stale_workload(const Session& session);

}  // namespace kiln::cli
