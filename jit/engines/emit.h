// Turns a plan's name into its kernels' source and its tables.
#pragma once

#include <string_view>
#include <vector>

#include "jit/compile/compiler.h"
#include "jit/graph/problem.h"
#include "jit/launch/variant.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

struct EmittedPlan {
  Variant variant;                    // its name is spelled in full, whatever `name` left to defaults
  std::vector<KernelSource> sources;  // indexed by Step::kernel
};

// The GPU as engines and rules see it: with no more SMs than the constraints allow.
GpuProfile within(GpuProfile gpu, const Constraints& constraints);

// The limit that a cap on SMs puts on a step's grid.
inline constexpr std::string_view capped_blocks = "the number of blocks, which max_sms caps,";

// Needs neither a GPU nor NVRTC. Throws Error: invalid_argument for a name that is malformed or has unknown
// engines or knobs, and unsupported, with the reason, for a plan that does not serve this problem.
EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name);

}  // namespace kiln
