// Collects the steps, workspace and limits that engines emit.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "jit/codegen/kernel_builder.h"
#include "jit/compile/compiler.h"
#include "jit/compile/functions.h"
#include "jit/fusion/group.h"
#include "jit/target/gpu_profile.h"

namespace kiln {

struct EmittedPlan {
  Variant variant;                    // its name spells out every knob
  std::vector<KernelSource> sources;  // indexed by Step::kernel
};

// The GPU as engines and rules see it: with no more SMs than the constraints allow.
inline GpuProfile within(GpuProfile gpu, const Constraints& constraints) {
  if (constraints.max_sms > 0) gpu.sm_count = std::min(gpu.sm_count, constraints.max_sms);
  return gpu;
}

// The limit that a cap on SMs puts on a step's grid.
inline constexpr std::string_view capped_blocks = "the number of blocks, which max_sms caps,";

class PlanBuilder {
 public:
  PlanBuilder(const Problem& problem, const GpuProfile& target, WorkspaceLayout layout)
      : gpu(within(target, problem.constraints)),
        workspace(std::move(layout)),
        is_capped_(problem.constraints.max_sms > 0),
        functions_(called_functions(problem)) {
    plan_.variant.tensor_count = static_cast<int>(problem.tensors.size());
    plan_.variant.variable_count = problem.variable_count;
  }

  void add_step(const KernelBuilder& kernel) {
    Step step{nullptr, static_cast<int>(plan_.sources.size()), kernel.table(), kernel.shape};
    step.shape.grid[2] = step.shape.grid[2] * condition;
    // A kernel that starts early waits on SMs of its own, beside those of the kernel before.
    step.shape.dependent = step.shape.dependent && gpu.has(Feature::pdl) && !is_capped_;
    if (is_capped_ && !kernel.is_single_pass())
      limit(std::string(capped_blocks), element_count(step.shape.grid), 0, gpu.sm_count);
    const Arch target = kernel.needs_family_target ? family_target(gpu.arch) : gpu.arch;
    plan_.sources.push_back({kernel.entry(), kernel.source(), target, step.table.bytes});
    plan_.sources.back().functions = functions_called_by(plan_.sources.back().text, functions_);
    plan_.variant.steps.push_back(std::move(step));
  }

  // The call is made where `is_served` is not 0. `add_fallback` adds the steps that do its work elsewhere,
  // and where the library declines.
  void add_library_call(const Vendor& vendor, ParamTable table, const Expr& is_served, auto add_fallback) {
    std::vector<Step>& steps = plan_.variant.steps;
    const std::size_t call = steps.size();
    steps.push_back({&vendor, 0, std::move(table), {.grid = {min(is_served, 1), 1, 1}, .threads = 1}});
    add_fallback();
    steps[call].kernel = static_cast<int>(steps.size() - call - 1);
  }

  // The grid of a kernel that loops over its tiles, with so many blocks on each SM, or with 0, a block for
  // each tile. The GPU spreads blocks over all its SMs, so a cap on SMs is a cap on blocks.
  Expr blocks_for(const Expr& tiles, int per_sm) const {
    if (is_capped_) return min(tiles, gpu.sm_count);
    return per_sm == 0 ? tiles : min(tiles, gpu.sm_count * per_sm);
  }

  // A limit that always holds costs nothing at launch.
  void limit(std::string what, const Expr& value, std::int64_t least = 0,
             std::int64_t most = std::numeric_limits<std::int32_t>::max()) {
    const auto fixed = value.as_constant();
    if (!fixed || *fixed < least || *fixed > most)
      plan_.variant.limits.push_back({std::move(what), value, least, most});
  }

  EmittedPlan finish(std::string name) {
    plan_.variant.name = std::move(name);
    plan_.variant.workspace_bytes = workspace.bytes();
    return std::move(plan_);
  }

  const GpuProfile gpu;  // with no more SMs than the problem may use
  WorkspaceLayout workspace;
  Expr condition = 1;  // the steps that are added now are skipped where this is 0

 private:
  const bool is_capped_;
  const std::vector<CalledFunction> functions_;
  EmittedPlan plan_;
};

}  // namespace kiln
