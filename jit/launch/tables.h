// What can be told from a variant's tables alone.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jit/launch/variant.h"

namespace kiln {

inline constexpr int max_map_rank = 5;

// Throws Error (internal) unless a launch can follow the tables without leaving its arrays.
void validate(const Variant& variant, std::size_t kernel_count);

// The same variant over other names: variable i becomes variables[i], and tensor i becomes tensors[i]. What
// is constant under the new names is folded, and so costs a launch nothing.
Variant rename(Variant variant, std::span<const Expr> variables, int variable_count,
               std::span<const int> tensors, int tensor_count);

// The variant's own limits and those of the hardware on its grids, sizes and tensor maps, less those that
// are constant and hold.
std::vector<Limit> all_limits(const Variant& variant);

// A set of variables. Those from 63 up share a bit, which can only cause a needless patch.
using VariableSet = std::uint64_t;
constexpr VariableSet variable_bit(std::size_t index) { return VariableSet{1} << (index < 63 ? index : 63); }

// The patch groups: a slot or a grid belongs to the group of each variable that it reads, and a slot that has
// a location to the group of that tensor.
VariableSet variables_of(const Slot& slot);
VariableSet variables_of(const LaunchShape& shape);
constexpr bool has_location(SlotKind kind) {
  return kind == SlotKind::address || kind == SlotKind::tensor_map;
}

}  // namespace kiln
