// Keeps outputs from overwriting inputs too early.
#include "jit/engines/aliases.h"

#include <algorithm>
#include <utility>

#include "jit/engines/scales.h"

namespace kiln {
namespace {

bool reads(const Group& group, int tensor) {
  return reads_aside(group, tensor) ||
         std::any_of(group.loads.begin(), group.loads.end(),
                     [&](const Placement& load) { return load.operand.location.tensor == tensor; }) ||
         std::any_of(group.operands.begin(), group.operands.end(),
                     [&](const auto& operand) { return operand && operand->location.tensor == tensor; });
}

}  // namespace

void protect_aliases(const Problem& problem, Partition& parts) {
  std::vector<Group>& groups = parts.groups;
  std::vector<Group> copies;
  for (auto group = groups.begin(); group != groups.end(); ++group) {
    for (Placement& store : group->stores) {
      const int tensor = store.operand.location.tensor;
      if (tensor == Location::workspace || problem.tensors[tensor].alias < 0) continue;
      const int input = problem.tensors[tensor].alias;
      // Only an epilogue reads each element in the thread that writes it, and none of its scales.
      const bool has_epilogue = group->kind <= GroupKind::matmul || group->kind == GroupKind::quantize;
      const auto first_unsafe = group + (has_epilogue && !reads_aside(*group, input) ? 1 : 0);
      if (std::none_of(first_unsafe, groups.end(), [&](const Group& later) { return reads(later, input); })) {
        continue;
      }
      Group copy{&problem, GroupKind::pointwise};
      copy.shape = store.operand.shape;
      copy.stores = {store};
      store.operand = parts.workspace.allocate(store.operand.dtype, store.operand.shape);
      copy.loads = {store};
      copies.push_back(std::move(copy));
    }
  }
  groups.insert(groups.end(), copies.begin(), copies.end());
}

}  // namespace kiln
