// The simulator's contents of a CUtensorMap, and the swizzle that TMA and the matrix instructions share.
#pragma once

#include <array>

#include "test/simulator/types.h"

namespace kiln::sim {

// Axes run from the innermost.
struct TensorMap {
  static constexpr u32 valid = 0x70616d74;

  u64 address;
  u32 mark = valid;
  u8 element_bytes;
  u8 rank;
  u8 swizzle_bytes;  // 16 for none
  std::array<u64, 5> extents;
  std::array<u64, 5> strides;  // in bytes
  std::array<u16, 5> box;
};

// Within each 8 rows of 128 bytes, the 16-byte chunks of a span of 32, 64 or 128 are permuted by the row.
constexpr u32 swizzle(u32 address, u32 span_bytes) {
  return address ^ (address >> 7 << 4 & (span_bytes - 1));
}

}  // namespace kiln::sim
