// Keeps outputs from overwriting inputs too early.
#include "jit/engines/aliases.h"

#include <algorithm>
#include <utility>

#include "jit/engines/chain.h"

namespace kiln {
namespace {

// Validation lets only pointwise ops read an input that is overwritten.
bool reads(const Group& group, int tensor) {
  return std::any_of(group.loads.begin(), group.loads.end(),
                     [&](const Placement& load) { return load.operand.location.tensor == tensor; });
}

}  // namespace

void protect_aliases(const Problem& problem, Partition& parts) {
  std::vector<Group>& groups = parts.groups;
  std::vector<Group> copies;
  for (auto group = groups.begin(); group != groups.end(); ++group) {
    const auto protect = [&](ValueId value, Operand& output) {
      if (output.location.tensor == Location::workspace) return;
      const int input = problem.tensors[output.location.tensor].alias;
      // The group itself reads each element in the thread that writes it.
      if (input < 0 ||
          std::none_of(group + 1, groups.end(), [&](const Group& later) { return reads(later, input); }))
        return;
      Operand waiting = parts.workspace.allocate(output.dtype, output.shape);
      copies.push_back(copy_group(problem, value, waiting, output));
      output = std::move(waiting);
    };
    for (Placement& store : group->stores) protect(store.value, store.operand);
    for (Total& total : group->totals) protect(total.value, total.destination);
  }
  groups.insert(groups.end(), copies.begin(), copies.end());
}

}  // namespace kiln
