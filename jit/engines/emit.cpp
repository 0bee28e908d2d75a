// Turns a plan's name into its kernels' source and its tables.
#include "jit/engines/emit.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include "jit/engines/engine.h"
#include "jit/engines/partition.h"
#include "jit/engines/plan_builder.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

std::vector<Choice> parse_choices(std::string_view name) {
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::StringRef(name).split(parts, '+');
  std::vector<Choice> choices;
  try {
    for (const llvm::StringRef part : parts) choices.push_back(Choice::parse(part));
  } catch (const Error& error) {
    fail(error.code(), "plan \"{}\": {}", name, error.what());
  }
  return choices;
}

}  // namespace

EmittedPlan emit_plan(const Problem& problem, const GpuProfile& gpu, std::string_view name) {
  std::vector<Choice> choices = parse_choices(name);
  const Partition parts = partition(problem);
  if (choices.size() != parts.groups.size()) {
    fail(ErrorCode::unsupported, "plan \"{}\" names {} engines, but the graph needs {}, joined by \"+\"",
         name, choices.size(), parts.groups.size());
  }

  PlanBuilder plan(problem, gpu, parts.workspace);
  for (const Limit& limit : parts.limits) plan.limit(limit.what, limit.value, limit.least, limit.most);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (const Objection objection = choices[i].emit(parts.groups[i], plan))
      fail(ErrorCode::unsupported, "plan \"{}\": {} declines: {}", name, choices[i].engine->name, *objection);
  }
  return plan.finish(join(choices, "+", [](const Choice& choice) { return choice.name(); }));
}

}  // namespace kiln
