// A plan for one bucket of sizes, as pure data: what engines emit, the store keeps and launches follow.
// Every expression is over the variables of the Problem.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>
#include "jit/graph/expr.h"
#include "jit/support/hash.h"

namespace kiln {

// Limits that let a launch work on the stack.
inline constexpr int max_param_bytes = 4096;
inline constexpr int workspace_alignment = 256;

// A place in device memory: one of the problem's tensors or the workspace, and a distance into it.
struct Location {
  static constexpr int workspace = -1;

  int tensor = workspace;
  Expr byte_offset = 0;

  bool operator==(const Location&) const = default;
};

// How to encode a tiled tensor map, innermost axis first. Elements outside the extents read as zero. An
// extent of 0 is encoded as 1, which the driver demands; the kernel then never uses the map.
struct TensorMapRecipe {
  int element_bytes = 0;  // 1, 2 or 4: the copy engine only moves bits
  std::vector<Expr> extents;
  std::vector<Expr> byte_strides;  // of every axis but the first
  std::vector<Expr> box;           // the first is a constant
  int swizzle_bytes = 0;           // 0, 32, 64 or 128
  int l2_promotion_bytes = 0;      // 0, 64, 128 or 256

  bool operator==(const TensorMapRecipe&) const = default;
};

enum class SlotKind {
  address,     // 8 bytes, from `location`
  tensor_map,  // 128 bytes, from `location` and `map`
  size,        // an i32, from `value`
  stride,      // an i64, from `value`
  scalar,      // 4 bytes: the low bits of the constant `value`
};

// One field of a kernel's parameter struct.
struct Slot {
  SlotKind kind;
  std::string name;  // in the kernel's source; never a user's
  int offset;
  Location location = {};
  Expr value = 0;
  TensorMapRecipe map = {};

  bool operator==(const Slot&) const = default;
};

constexpr int slot_bytes(SlotKind kind) {
  if (kind == SlotKind::tensor_map) return 128;
  return kind == SlotKind::address || kind == SlotKind::stride ? 8 : 4;
}

// A kernel takes one struct by value. Bytes that no slot covers are padding, and zero.
struct ParamTable {
  int bytes = 0;
  std::vector<Slot> slots;

  bool operator==(const ParamTable&) const = default;
};

struct LaunchShape {
  std::array<Expr, 3> grid{1, 1, 1};  // a step whose grid has a 0 is skipped
  int threads = 0;
  int cluster = 1;  // blocks along x
  int shared_bytes = 0;
  bool dependent = false;  // may start before the previous kernel of the stream has finished

  bool operator==(const LaunchShape&) const = default;
};

struct Vendor;

struct Step {
  // Null for a kernel. A library call's table fills its call, and its shape says only whether it is skipped.
  const Vendor* vendor = nullptr;
  // An index into the kernels that come with the variant. Of a library call: how many of the next steps do
  // its work if it is skipped, or if the library declines it.
  int kernel = 0;
  ParamTable table;
  LaunchShape shape;

  bool operator==(const Step&) const = default;
};

// The variant is correct wherever least <= value <= most holds for all its limits.
struct Limit {
  std::string what;  // for the error: "the number of tiles"
  Expr value;
  std::int64_t least;
  std::int64_t most;

  bool operator==(const Limit&) const = default;
};

struct Variant {
  std::string name;  // "engine[knob=value,...]", with "+" between the parts of a partitioned graph
  int tensor_count = 0;
  int variable_count = 0;
  std::vector<Step> steps;
  Expr workspace_bytes = 0;  // never falls as a size grows
  std::vector<Limit> limits;

  bool calls_vendor() const {
    return std::any_of(steps.begin(), steps.end(), [](const Step& step) { return step.vendor != nullptr; });
  }
  bool operator==(const Variant&) const = default;
};

struct Kernel {
  Key key;
  std::string entry;     // the name of its one __global__ function
  std::string source;    // as rendered, without the embedded headers that it includes
  std::string compiler;  // "NVRTC 13.0"
  std::string cubin;
  int registers = 0;
  int spill_bytes = 0;

  bool operator==(const Kernel&) const = default;
};

}  // namespace kiln
