// Turns a plan into its kernels' source and its tables.
#include "jit/engines/emit.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

void require_served(const Unsupported& reason, std::string_view plan, const Choice& choice) {
  if (reason)
    fail(ErrorCode::unsupported, "plan {}: {} declines: {}", quote(plan), choice.engine().name, *reason);
}

}  // namespace

PlanSpec PlanSpec::parse(std::string_view name) {
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::StringRef(name).split(parts, '+');
  PlanSpec spec;
  try {
    for (const llvm::StringRef part : parts) spec.choices.push_back(Choice::parse(part));
  } catch (const Error& error) {
    fail(error.code(), "plan {}: {}", quote(name), error.what());
  }
  return spec;
}

std::string PlanSpec::name() const {
  return join(choices, "+", [](const Choice& choice) { return choice.name(); });
}

bool PlanSpec::calls_vendor() const {
  return std::any_of(choices.begin(), choices.end(),
                     [](const Choice& choice) { return choice.engine().vendor != nullptr; });
}

PlanSpec resolve_plan(const Partition& parts, const GpuProfile& gpu, std::string_view name) {
  PlanSpec spec = PlanSpec::parse(name);
  if (spec.choices.size() != parts.groups.size()) {
    fail(ErrorCode::unsupported, "plan {} names {} engines, but the graph needs {}, joined by \"+\"",
         quote(name), spec.choices.size(), parts.groups.size());
  }
  for (auto fusion = parts.groups.begin(); Choice & choice : spec.choices) {
    const GpuProfile allowed = within(gpu, fusion->problem->constraints);
    require_served(choice.engine().declines(*fusion, allowed), name, choice);
    require_served(choice.resolve_knobs(*fusion++, allowed), name, choice);
  }
  return spec;
}

EmittedPlan emit_plan(const Partition& parts, const GpuProfile& gpu, PlanSpec spec) {
  PlanBuilder plan(*parts.groups.at(0).problem, gpu, parts.workspace);
  for (const Limit& limit : parts.limits) plan.limit(limit.what, limit.value, limit.least, limit.most);
  const std::string name = spec.name();
  for (auto fusion = parts.groups.begin(); Choice & choice : spec.choices)
    require_served(choice.emit(*fusion++, plan), name, choice);
  return plan.finish(name);
}

EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name) {
  const Partition parts = partition(problem);
  return emit_plan(parts, gpu, resolve_plan(parts, gpu, name));
}

}  // namespace kiln
