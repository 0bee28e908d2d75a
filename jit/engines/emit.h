// Turns a plan's name into its kernels' source and its tables.
#pragma once

#include <string_view>
#include <vector>

#include "jit/codegen/plan_builder.h"
#include "jit/graph/problem.h"
#include "jit/launch/variant.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

// Needs neither a GPU nor NVRTC. Throws Error: invalid_argument for a name that is malformed or has unknown
// engines or knobs, and unsupported, with the reason, for a plan that does not serve this problem.
EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name);

}  // namespace kiln
