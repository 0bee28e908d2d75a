// Where the matrix instructions find their elements: in registers, in shared memory and in tensor memory.
// test/simulated/layouts_test.cpp holds these against values that CUTLASS computes.
#pragma once

#include <array>

#include "test/simulator/tensor_map.h"

namespace kiln::sim {

struct Cell {
  int row, column;

  bool operator==(const Cell&) const = default;
};

// Element i of a lane's register r, in the A of mma.sync (row, k) and in its B (column, k).
constexpr Cell a_fragment_cell(int lane, int r, int i, int per_word) {
  return {lane / 4 + r % 2 * 8, (r / 2 * 4 + lane % 4) * per_word + i};
}
constexpr Cell b_fragment_cell(int lane, int r, int i, int per_word) {
  return {lane / 4, (r * 4 + lane % 4) * per_word + i};
}

// The lane whose register has the scales of a row of A, or of a column of B, in a block-scaled mma.sync.
constexpr int a_scale_lane(int row, int selector) { return row % 8 * 4 + 2 * selector + row / 8; }
constexpr int b_scale_lane(int column, int selector) { return column * 4 + selector; }

// Byte i of a lane's register r after ldmatrix.m16n16.trans.b8. The row is the lane that gave its address.
constexpr Cell transposed_byte_cell(int lane, int r, int i) {
  return {r / 2 * 16 + lane % 4 * 4 + i, lane / 4 + r % 2 * 8};
}

// A cell of tensor memory is (lane, column). This is a thread's register r of tcgen05.ld or tcgen05.st.
enum class TransferShape { of_16x128b, of_16x256b };
constexpr Cell transfer_cell(TransferShape shape, int thread, int r) {
  if (shape == TransferShape::of_16x128b) return {thread / 4 + r % 2 * 8, r / 2 * 4 + thread % 4};
  return {thread / 4 + r / 2 % 2 * 8, r / 4 * 8 + thread % 4 * 2 + r % 2};
}

// The cell with the scales of a row of A or a column of B, in each quarter of the lanes.
constexpr Cell scale_cell(int outer) { return {outer % 32, outer / 32}; }

// An operand in shared memory, by the ISA's canonical layouts. A row is one of M or of N.
struct MatrixDescriptor {
  static constexpr u32 chunk_bytes = 16;

  // wgmma's and tcgen05's have these bits in common.
  explicit constexpr MatrixDescriptor(u64 bits)
      : start(field(bits)),
        leading(field(bits >> 16)),
        stride(field(bits >> 32)),
        span(std::array{16, 128, 64, 32}[bits >> 62]) {}

  // The address of a byte along the contiguous axis.
  constexpr u32 k_major(u32 row, u32 byte) const {
    const u32 along = span == chunk_bytes ? byte / chunk_bytes * leading + byte % chunk_bytes : byte;
    return swizzle(start + row / 8 * stride + row % 8 * span + along, span);
  }
  constexpr u32 mn_major(u32 byte, u32 k) const {
    const auto [along_mn, along_k] =
        span == chunk_bytes ? std::pair(stride, leading) : std::pair(leading, stride);
    return swizzle(start + byte / span * along_mn + byte % span + k / 8 * along_k + k % 8 * span, span);
  }

  u32 start, leading, stride, span;

 private:
  static constexpr u32 field(u64 bits) { return low_bits(bits, 14) << 4; }
};

enum class MmaKind { f16, f8f6f4, mxf8f6f4, mxf4, mxf4nvf4 };

// The descriptor of a tcgen05.mma. A type that the simulator does not know has no name.
struct InstructionDescriptor {
  struct Operand {
    std::string_view type;
    bool is_negated, is_mn_major;
    int scale_id;
  };

  constexpr InstructionDescriptor(MmaKind kind, u32 bits)
      : a{type_of(kind, bits >> 7 & 7), (bits >> 13 & 1) != 0, (bits >> 15 & 1) != 0,
          static_cast<int>(bits >> 29 & 3)},
        b{type_of(kind, bits >> 10 & 7), (bits >> 14 & 1) != 0, (bits >> 16 & 1) != 0,
          static_cast<int>(bits >> 4 & 3)},
        m(static_cast<int>(bits >> 24 & 31) * 16),
        n(static_cast<int>(bits >> 17 & 63) * 8),
        has_ue8m0_scales((bits >> 23 & 1) != 0),
        // Without scales, bits 4 and 5 give the type of D, which must be f32.
        is_known(!a.type.empty() && !b.type.empty() &&
                 (kind >= MmaKind::mxf8f6f4 ? (bits & 0x8000004f) == 0 : (bits & 0xe080007f) == 0x10)) {}

  Operand a, b;
  int m, n;
  bool has_ue8m0_scales;
  bool is_known;

 private:
  static constexpr std::string_view type_of(MmaKind kind, u32 code) {
    if (code > 1) return {};
    if (kind == MmaKind::f16) return code == 0 ? "f16" : "bf16";
    if (kind <= MmaKind::mxf8f6f4) return code == 0 ? "e4m3" : "e5m2";
    return code == 1 ? "e2m1" : "";
  }
};

}  // namespace kiln::sim
