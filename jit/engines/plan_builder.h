// Collects the steps, workspace and limits that engines emit.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "jit/engines/emit.h"
#include "jit/engines/kernel_builder.h"
#include "jit/engines/workspace.h"

namespace kiln {

class PlanBuilder {
 public:
  PlanBuilder(const Problem& problem, const GpuProfile& target, WorkspaceLayout layout)
      : gpu(target), workspace(std::move(layout)) {
    plan_.variant.tensor_count = static_cast<int>(problem.tensors.size());
    plan_.variant.variable_count = problem.variable_count;
  }

  void add_step(const KernelBuilder& kernel) {
    Step step{StepKind::cubin, static_cast<int>(plan_.sources.size()), kernel.table(), kernel.shape};
    step.shape.dependent = step.shape.dependent && gpu.arch >= Arch::sm90a;
    plan_.sources.push_back({kernel.entry(), kernel.source(), gpu.arch, step.table.bytes});
    plan_.variant.steps.push_back(std::move(step));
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

  const GpuProfile& gpu;
  WorkspaceLayout workspace;

 private:
  EmittedPlan plan_;
};

}  // namespace kiln
