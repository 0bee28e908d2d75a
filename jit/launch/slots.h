// Writes slots into a kernel's parameters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "jit/launch/driver.h"
#include "jit/launch/variant.h"

namespace kiln {

// The value of each variable.
using Values = std::span<const std::int64_t>;

// Parameters are held in these, so that the tensor maps in them are aligned.
struct alignas(128) ParamLine {
  std::byte bytes[128];
};

// Where one launch finds its tensors and its workspace.
struct Addresses {
  std::span<const void* const> tensors;
  const void* workspace = nullptr;

  const void* base(int tensor) const { return tensor == Location::workspace ? workspace : tensors[tensor]; }
};

// `base` is the address of the slot's tensor, if it has one. A tensor map needs a current context.
// Returns false for the map of an empty tensor, which move_slot() must leave alone.
bool write_slot(const Driver& driver, const Slot& slot, Values values, const void* base, ParamLine* params);

// Changes only the address in a slot that was written with these values.
void move_slot(const Driver& driver, const Slot& slot, Values values, const void* base, ParamLine* params);

}  // namespace kiln
