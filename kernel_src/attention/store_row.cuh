// Stores one of a thread's two rows of an accumulator straight from registers, so that no shared memory is
// needed and any layout of rows will do.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/global.cuh"
#include "ptx/thread.cuh"
#include "tile/layout.cuh"

namespace kiln {

// Transposes the 2 x 2 matrix that two lanes hold.
template <int Distance>
void transpose_lanes(int lane, u32& low, u32& high) {
  const bool is_upper = (lane & Distance) != 0;
  const u32 received = __shfl_xor_sync(full_mask, is_upper ? low : high, Distance);
  low = is_upper ? received : low;
  high = is_upper ? high : received;
}

// The row has `Size` columns, and the accumulator a multiple of 32. `Vector` elements can move at once. If
// `InFours`, a lane has four adjacent columns of every 16. The whole warp takes part.
template <int Size, int Vector = 8, bool InFours = false, class Element, int Count>
void store_row(Element* destination, bool is_live, int lane, const float (&values)[Count], int row,
               float scale, i64 column_stride = 1) {
  if constexpr (sizeof(Element) != 2 || Vector < 8) {
#pragma unroll
    for (int i = 2 * row; i < Size / 2; i += 4) {
      const int column = InFours ? i / 8 * 16 + lane % 4 * 4 + i / 4 % 2 * 2 : fragment_column(lane, i);
      if constexpr (is_same<Element, f32> && Vector >= 2) {
        store_if(is_live, destination + column, values[i] * scale, values[i + 1] * scale);
      } else if (is_live) {
        destination[column * column_stride] = narrow<Element>(values[i] * scale);
        destination[(column + 1) * column_stride] = narrow<Element>(values[i + 1] * scale);
      }
    }
  } else {
    // The four lanes of a row exchange pairs, so that each has 16 adjacent bytes.
#pragma unroll
    for (int first = 0; first < Size; first += 32) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = first / 2 + 4 * j + 2 * row;
        pairs[j] = pack<Element>(values[i] * scale, values[i + 1] * scale);
      }
      if constexpr (!InFours) {
        transpose_lanes<1>(lane, pairs[0], pairs[1]);
        transpose_lanes<1>(lane, pairs[2], pairs[3]);
      }
      transpose_lanes<InFours ? 1 : 2>(lane, pairs[0], pairs[2]);
      transpose_lanes<InFours ? 1 : 2>(lane, pairs[1], pairs[3]);
      const int column = first + (InFours ? lane % 2 * 16 + lane / 2 % 2 * 8 : lane % 4 * 8);
      store_if(is_live && (first + 32 <= Size || column < Size), destination + column, pairs);
    }
  }
}

}  // namespace kiln
