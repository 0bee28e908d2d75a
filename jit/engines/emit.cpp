// Turns a plan's name into its kernels' source and its tables.
#include "jit/engines/emit.h"

#include <algorithm>

#include "jit/codegen/plan_builder.h"
#include "jit/engines/engine.h"
#include "jit/fusion/partition.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {

EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name) {
  std::vector<Choice> choices = parse_plan(name);
  const Partition parts = partition(problem);
  if (choices.size() != parts.groups.size()) {
    fail(ErrorCode::unsupported, "plan {} names {} engines, but the graph needs {}, joined by \"+\"",
         quote(name), choices.size(), parts.groups.size());
  }

  PlanBuilder plan(problem, gpu, parts.workspace);
  for (const Limit& limit : parts.limits) plan.limit(limit.what, limit.value, limit.least, limit.most);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (const Unsupported reason = choices[i].emit(parts.groups[i], plan))
      fail(ErrorCode::unsupported, "plan {}: {} declines: {}", quote(name), choices[i].engine->name, *reason);
  }
  return plan.finish(plan_name(choices));
}

}  // namespace kiln
