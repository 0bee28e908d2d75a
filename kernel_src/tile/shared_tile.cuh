// A matrix in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/shared.cuh"
#include "ptx/thread.cuh"
#include "ptx/wgmma.cuh"
#include "tile/layout.cuh"

namespace kiln {

// Columns run along the axis that is contiguous in global memory, and are cut into boxes one swizzle wide.
template <class Element, int Rows, int Columns, int SwizzleBytes = 128>
struct alignas(8 * SwizzleBytes) SharedTile {
  static constexpr int rows = Rows;
  static constexpr int box_columns = SwizzleBytes / sizeof(Element);
  static constexpr int boxes = Columns / box_columns;
  static constexpr int box_bytes = Rows * SwizzleBytes;
  static_assert(Rows % 8 == 0, "the swizzle repeats every 8 rows");
  static_assert(Columns % box_columns == 0);

  // For TMA.
  u32 box_address(int box, int row = 0) const {
    return shared_address(this) + box * box_bytes + row * SwizzleBytes;
  }

  // For ordinary loads and stores.
  u32 address(int row, int column) const {
    return box_address(column / box_columns) +
           swizzle<SwizzleBytes>(row, column % box_columns * sizeof(Element));
  }

  // Or up to 16 bytes from there on, as another type.
  template <class As = Element>
  As element(int row, int column) const {
    return *reinterpret_cast<const As*>(bytes + (address(row, column) - shared_address(this)));
  }

  // For wgmma: the operand that starts at (row, column) is descriptor() + step_to(row, column).
  u64 descriptor() const { return matrix_descriptor<SwizzleBytes>(shared_address(this), box_bytes); }
  static constexpr u32 step_to(int row, int column) {
    return (column / box_columns * box_bytes + row * SwizzleBytes + column % box_columns * sizeof(Element)) /
           16;
  }

  // A warp writes its accumulators to the first 16 rows.
  void write_fragment(int lane, const float* values) {
    if constexpr (sizeof(Element) == 1) {
#pragma unroll
      for (int i = 0; i < Columns / 2; i += 2) {
        // Only the 16-byte piece goes through the swizzle, so four pairs share an address register.
        const u32 piece = address(lane / 4, fragment_column(lane, i / 8 * 8));
        store_shared_low<2>(piece + fragment_row(0, i) * SwizzleBytes + fragment_column(0, i % 8),
                            pack<Element>(values[i], values[i + 1]));
      }
    } else if constexpr (sizeof(Element) == 2) {
      u32 pairs[Columns / 4];
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) pairs[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
      write_pairs(lane, pairs);
    } else {
      static_assert(is_same<Element, f32>);
#pragma unroll
      for (int i = 0; i < Columns / 2; i += 2) {
        store_shared(address(fragment_row(lane, i), fragment_column(lane, i)), values[i], values[i + 1]);
      }
    }
  }

  // The same, for accumulators that are already rounded to 16 bits.
  void write_pairs(int lane, const u32 (&pairs)[Columns / 4]) {
#pragma unroll
    for (int i = 0; i < Columns / 4; i += 4)
      stmatrix(address(lane % 16, 4 * i + lane / 16 * 8), pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
  }

  // The same to the 16 columns of a tile of bytes.
  void write_transposed_fragment(int lane, const float* values) {
    static_assert(sizeof(Element) == 1 && Columns == 16 && SwizzleBytes == 16, "such a tile is not swizzled");
#pragma unroll
    for (int i = 0; i < Rows / 2; i += 2) {
      const u32 pair = pack<Element>(values[i], values[i + 1]);
      const u32 place = box_address(0, fragment_column(lane, i)) + fragment_row(lane, i);
      store_shared_low<1>(place, pair);
      store_shared_low<1>(place + SwizzleBytes, pair >> 8);
    }
  }

  // Done by a whole warp, for the tensor cores to read.
  void clear_rows_from(int row) {
#pragma unroll 1
    for (int byte = row * SwizzleBytes + lane_index() * 16; byte < box_bytes; byte += 32 * 16) {
      for (int i = 0; i < boxes; ++i) store_shared(box_address(i) + byte, {0, 0, 0, 0});
    }
    fence_proxy_async();
  }

  u8 bytes[boxes * box_bytes];
};

}  // namespace kiln
