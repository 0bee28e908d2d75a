// Writes slots into a kernel's parameters.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "jit/launch/driver.h"
#include "jit/launch/formula.h"
#include "jit/launch/tables.h"

namespace kiln {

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

// An address that the driver accepts in a tensor map, for one that is never followed.
inline constexpr std::uintptr_t unused_address = 256;

// How a written slot follows its tensor, for as long as the variables that it reads keep their values.
struct Anchor {
  enum class Kind { none, address, tensor_map };

  Kind kind = Kind::none;  // as for a number, or the map of an empty tensor
  int offset = 0;
  std::int64_t distance = 0;  // from the tensor's base, in bytes

  void* address(const void* base) const {
    return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(base) + distance);
  }

  // Changes only the slot's address, in a third of the time that encoding a map takes.
  void move(const Driver& driver, const void* base, ParamLine* params) const {
    void* field = reinterpret_cast<std::byte*>(params) + offset;
    void* target = address(base);
    if (kind == Kind::tensor_map) {
      driver.check(driver.replace_tensor_map_address(static_cast<CUtensorMap*>(field), target),
                   "moving a tensor map");
    } else if (kind == Kind::address) {
      std::memcpy(field, &target, sizeof target);
    }
  }
};

// A validated slot, in the driver's terms. The slot must outlive it.
class SlotWriter {
 public:
  explicit SlotWriter(const Slot& slot);

  // `base` is the address of the slot's tensor, if it has one. A tensor map needs a current context.
  Anchor write(const Driver& driver, Values values, const void* base, ParamLine* params) const;

 private:
  struct Axis {
    Formula extent;
    Formula byte_stride;
    Formula box;
  };

  // Returns whether the tensor has elements.
  bool encode_map(const Driver& driver, Values values, void* address, CUtensorMap* map) const;

  SlotKind kind_;
  int offset_;
  Formula value_;  // or, where it has a location, the distance into the tensor
  cuuint32_t rank_;
  CUtensorMapDataType data_type_;
  CUtensorMapSwizzle swizzle_;
  CUtensorMapL2promotion l2_promotion_;

  std::array<Axis, max_map_rank> axes_;
};

}  // namespace kiln
