// Validates variants, renames their variables, and derives their limits and patch groups.
#include "jit/launch/tables.h"

#include <algorithm>
#include <limits>

#include "jit/launch/vendor.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

constexpr int max_block_threads = 1024;
constexpr int max_cluster = 16;
constexpr int max_box_extent = 256;
constexpr std::int64_t max_i32 = std::numeric_limits<std::int32_t>::max();
constexpr std::array<std::int64_t, 3> max_grid{max_i32, 65535, 65535};
constexpr std::int64_t max_map_extent = std::int64_t{1} << 32;
constexpr std::int64_t max_map_stride = (std::int64_t{1} << 40) - 1;

// These take a const or a mutable object.
void visit_slot(auto& slot, auto&& visit) {
  visit(slot.location.byte_offset);
  visit(slot.value);
  for (auto& extent : slot.map.extents) visit(extent);
  for (auto& stride : slot.map.byte_strides) visit(stride);
  for (auto& extent : slot.map.box) visit(extent);
}

void visit_variant(auto& variant, auto&& visit) {
  for (auto& step : variant.steps) {
    for (auto& slot : step.table.slots) visit_slot(slot, visit);
    for (auto& extent : step.shape.grid) visit(extent);
  }
  visit(variant.workspace_bytes);
  for (auto& limit : variant.limits) visit(limit.value);
}

VariableSet variables_in(const Expr& expr) {
  VariableSet set = 0;
  for (const int variable : expr.variables()) set |= variable_bit(variable);
  return set;
}

bool is_among(int value, std::initializer_list<int> choices) {
  return std::find(choices.begin(), choices.end(), value) != choices.end();
}

bool is_encodable(const TensorMapRecipe& map) {
  const std::size_t rank = map.extents.size();
  if (rank > max_map_rank || map.box.size() != rank || map.byte_strides.size() + 1 != rank) return false;
  // The driver checks an extent that is known only at run time.
  const auto fits = [](const Expr& extent) {
    return extent.as_constant().value_or(1) >= 1 && extent.as_constant().value_or(1) <= max_box_extent;
  };
  if (!std::all_of(map.box.begin(), map.box.end(), fits) || !is_among(map.element_bytes, {1, 2, 4})) {
    return false;
  }
  const std::int64_t row_bytes = map.box[0].as_constant().value_or(1) * map.element_bytes;
  return is_among(map.swizzle_bytes, {0, 32, 64, 128}) &&
         is_among(map.l2_promotion_bytes, {0, 64, 128, 256}) && row_bytes % 16 == 0 &&
         (map.swizzle_bytes == 0 || row_bytes <= map.swizzle_bytes);
}

// The first rule that the slot breaks, if any. Marks its bytes in `taken`.
const char* slot_fault(const Slot& slot, int tensor_count, std::vector<bool>& taken) {
  if (slot.kind < SlotKind::address || slot.kind > SlotKind::scalar) return "is of an unknown kind";
  const int bytes = slot_bytes(slot.kind);
  if (slot.offset < 0 || slot.offset > std::ssize(taken) - bytes) return "lies outside the struct";
  if (slot.offset % bytes != 0) return "is misaligned";
  const auto first = taken.begin() + slot.offset;
  if (std::count(first, first + bytes, true) != 0) return "overlaps another";
  std::fill(first, first + bytes, true);
  if (slot.location.tensor < Location::workspace || slot.location.tensor >= tensor_count) {
    return "names no tensor";
  }
  if (slot.kind == SlotKind::tensor_map && !is_encodable(slot.map)) return "is not a valid tensor map";
  if (slot.kind == SlotKind::scalar && !slot.value.as_constant()) return "is not a constant";
  return nullptr;
}

}  // namespace

void validate(const Variant& variant, std::size_t kernel_count) {
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds) fail(ErrorCode::internal, "the tables of {} are wrong: {}", variant.name, fault);
  };
  for (const Step& step : variant.steps) {
    if (step.vendor == nullptr) {
      require(static_cast<std::size_t>(step.kernel) < kernel_count, "a step names no kernel");
    } else {
      require(step.table.bytes <= step.vendor->call_bytes, "a library call has a struct of another size");
      require(step.kernel >= 0 && step.kernel <= &variant.steps.back() - &step,
              "a library call stands for steps that are not there");
    }
    require(step.table.bytes >= 1 && step.table.bytes <= max_param_bytes, "a struct's size is out of range");
    const LaunchShape& shape = step.shape;
    require(shape.threads >= 1 && shape.threads <= max_block_threads && shape.cluster >= 1 &&
                shape.cluster <= max_cluster && shape.shared_bytes >= 0,
            "a launch shape is out of range");
    std::vector<bool> taken(step.table.bytes);
    for (const Slot& slot : step.table.slots) {
      if (const char* fault = slot_fault(slot, variant.tensor_count, taken)) {
        require(false, fmt::format("the slot {} {}", slot.name, fault));
      }
    }
  }
  visit_variant(variant, [&](const Expr& expr) {
    for (const int variable : expr.variables()) {
      require(variable >= 0 && variable < variant.variable_count, "an expression names no variable");
    }
  });
}

Variant rename(Variant variant, std::span<const Expr> variables, int variable_count,
               std::span<const int> tensors, int tensor_count) {
  visit_variant(variant, [&](Expr& expr) {
    if (!expr.as_constant()) expr = expr.substitute(variables);
  });
  for (Step& step : variant.steps) {
    for (Slot& slot : step.table.slots) {
      if (slot.location.tensor != Location::workspace) slot.location.tensor = tensors[slot.location.tensor];
    }
  }
  variant.variable_count = variable_count;
  variant.tensor_count = tensor_count;
  return variant;
}

std::vector<Limit> all_limits(const Variant& variant) {
  std::vector<Limit> limits;
  const auto add = [&](std::string_view what, const Expr& value, std::int64_t least, std::int64_t most) {
    const auto constant = value.as_constant();
    if (constant && *constant >= least && *constant <= most) return;
    const bool implied = std::any_of(limits.begin(), limits.end(), [&](const Limit& limit) {
      return limit.value == value && limit.least >= least && limit.most <= most;
    });
    if (!implied) limits.push_back({std::string(what), value, least, most});
  };
  for (const Limit& limit : variant.limits) add(limit.what, limit.value, limit.least, limit.most);
  for (const Step& step : variant.steps) {
    for (std::size_t axis = 0; axis < max_grid.size(); ++axis) {
      add("the number of blocks along an axis", step.shape.grid[axis], 0, max_grid[axis]);
    }
    for (const Slot& slot : step.table.slots) {
      if (slot.kind == SlotKind::size) add("a size", slot.value, -max_i32, max_i32);
      for (const Expr& extent : slot.map.extents) add("an extent", extent, 0, max_map_extent);
      for (const Expr& stride : slot.map.byte_strides) add("a stride in bytes", stride, 0, max_map_stride);
    }
  }
  add("the workspace's size", variant.workspace_bytes, 0, std::numeric_limits<std::int64_t>::max() - 1);
  return limits;
}

VariableSet variables_of(const Slot& slot) {
  VariableSet set = 0;
  visit_slot(slot, [&](const Expr& expr) { set |= variables_in(expr); });
  return set;
}

VariableSet variables_of(const LaunchShape& shape) {
  return variables_in(shape.grid[0]) | variables_in(shape.grid[1]) | variables_in(shape.grid[2]);
}

}  // namespace kiln
