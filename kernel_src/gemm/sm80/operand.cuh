// One operand of gemm/sm80/mma_gemm.cuh: how cp.async brings it to a stage as it is stored, and how a warp
// takes it from there in the form that mma.sync multiplies.
#pragma once

#include "gemm/sm80/staged_scales.cuh"
#include "ptx/mma.cuh"
#include "ptx/thread.cuh"

namespace kiln {

// The part of an operand that a stage takes. What lies past the ends reads as zeros.
struct Window {
  int outer, outer_end;
  int k, k_end;
};

// Rows run along the axis that is contiguous in global memory, and are cut into boxes one swizzle wide.
template <class Config, class Side>
struct alignas(128) StagedData {
  static constexpr int bits = bits_of<typename Side::Stored>;
  static constexpr int rows = Side::transposed ? Config::tile_k : Side::extent;
  static constexpr int row_bytes = (Side::transposed ? Side::extent : Config::tile_k) * bits / 8;
  static constexpr int swizzle_bytes = lesser(row_bytes, 128);

  // The swizzle repeats every 8 rows, so a constant `down` is mostly a constant in the address.
  static u32 offset(unsigned row, int down, unsigned byte) {
    u32 place = byte / swizzle_bytes * rows * swizzle_bytes +
                swizzle<swizzle_bytes>(row + down % 8, byte % swizzle_bytes);
    // The compiler would otherwise keep each term in a register of its own.
    asm("" : "+r"(place));
    return place + down / 8 * 8 * swizzle_bytes;
  }

  // Starts one of several parts of the copies that bring a window of `view` to the place `first`.
  template <class View>
  void fetch(const View& view, int first, const Window& window, int part, int parts) {
    constexpr int piece = 128 / bits;
    constexpr int copied_rows = Side::transposed ? Config::tile_k : Side::span;
    constexpr int row_pieces = (Side::transposed ? Side::span : Config::tile_k) / piece;
    constexpr int pass_rows = Config::threads / row_pieces;
    static_assert(Config::threads % row_pieces == 0);

    const int row = threadIdx.x / row_pieces;
    const int column = threadIdx.x % row_pieces * piece;
    const int source_row = (Side::transposed ? window.k : window.outer) + row;
    const int source_column = (Side::transposed ? window.outer : window.k) + column;
    const int rows_left = (Side::transposed ? window.k_end : window.outer_end) - source_row;
    const int columns_left = (Side::transposed ? window.outer_end : window.k_end) - source_column;
    const int live_rows = columns_left > 0 ? rows_left : 0;
    const int valid = min(columns_left, piece) * bits / 8;
    const i64 stride = (Side::transposed ? view.column_stride : view.row_stride) * sizeof(*view.base);
    const u8* source = reinterpret_cast<const u8*>(view.base) + source_row * stride +
                       u64{static_cast<u32>(source_column)} / piece * 16;
#pragma unroll
    for (int down = 0; down < copied_rows; down += pass_rows) {
      if (down * parts / copied_rows != part) continue;
      if (down + pass_rows > copied_rows && row + down >= copied_rows) break;
      const u32 place = Side::transposed ? offset(row, down, (first + column) * bits / 8)
                                         : offset(row, first + down, column * bits / 8);
      if constexpr (Side::ragged) {
        cp_async_padded(shared_address(bytes) + place, source + down * stride, down < live_rows ? valid : 0);
      } else {
        cp_async_or_zero(shared_address(bytes) + place, source + down * stride, down < live_rows);
      }
    }
  }

  u8 bytes[rows * row_bytes];
};

template <class Config, class Side, bool HasScales = Side::scaling != Scaling::none>
struct StagedOperand {
  StagedData<Config, Side> data;
};

template <class Config, class Side>
struct StagedOperand<Config, Side, true> {
  StagedData<Config, Side> data;
  StagedScales<Side, Config::tile_k, Config::threads> scales;
};

// A warp's share of an operand for one mma's K, in units of 16 rows of A or 16 columns of B.
template <class Config, class Side, int Units>
class Fragments {
 public:
  using Stored = typename Side::Stored;
  using Element = typename Side::Element;
  using Data = StagedData<Config, Side>;

  // The warp's share of the stage starts at (`outer`, `first_k`), and this slice `k` further.
  void load(const StagedOperand<Config, Side>& operand, int outer, int first_k, int k) {
    if constexpr (Side::scaling != Scaling::none) {
      if (k % Side::block == 0) load_scales(operand.scales, outer, first_k + k);
    }
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      if constexpr (is_same<Stored, f32> && Side::transposed) {
        load_words(operand.data, outer, first_k, unit, k);
      } else if constexpr (is_same<Stored, Element>) {
        load_whole(operand.data, outer, first_k, unit, k);
      } else {
        load_narrow(operand.data, outer, first_k, unit, k);
      }
    }
  }

  // Apart from load(), so that it need not wait for shared memory.
  Fragments widened() const {
    Fragments wide = *this;
    if constexpr (!is_same<Stored, Element>) {
#pragma unroll
      for (int i = 0; i < 4 * Units; ++i) {
        u32& pair = wide.registers[i / 4][i % 4];
        pair = widen_pair<Element, Stored>(pair);
        if constexpr (Side::scaling == Scaling::elements)
          pair = multiply_pairs<Element>(pair, scales_[i / 4][outer_half(i % 4)][0]);
      }
    }
    return wide;
  }

  // Times the scale of row or column `index` of a sum's two, in one half of a unit.
  float scaled(float x, int unit, int half, int index = 0) const {
    return Side::scaling == Scaling::sums ? x * __uint_as_float(scales_[unit][half][index]) : x;
  }

  // A's are one operand of mma. B's are two, for the halves of the unit.
  u32 registers[Units][4];

 private:
  static constexpr bool is_a = is_same<Side, typename Config::A>;
  static constexpr int outer_half(int index) { return is_a ? index % 2 : index / 2; }
  static constexpr int k_half(int index) { return is_a ? index / 2 : index % 2; }

  void load_whole(const Data& data, int outer, int first_k, int unit, int k) {
    const int line = lane_index() % 8;
    const int matrix = lane_index() / 8;
    outer += 8 * outer_half(matrix);
    const u32 place =
        Side::transposed
            ? Data::offset(first_k + 8 * k_half(matrix) + line, k, 2 * outer + 32 * unit)
            : Data::offset(outer + line, 16 * unit, (first_k + k) * sizeof(Element) + 16 * k_half(matrix));
    ldmatrix<Side::transposed>(shared_address(&data) + place, registers[unit]);
  }

  // ldmatrix cannot transpose 32 bits.
  void load_words(const Data& data, int outer, int first_k, int unit, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int across = outer + 16 * unit + 8 * outer_half(i) + lane_index() / 4;
      registers[unit][i] = load_shared(
          shared_address(&data) + Data::offset(first_k + lane_index() % 4 + 4 * k_half(i), k, 4 * across));
    }
  }

  // ldmatrix deals out four bytes to a lane, which here needs one or two.
  void load_narrow(const Data& data, int outer, int first_k, int unit, int k) {
    const int line = outer + lane_index() / 4;
    const int pair = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int across = 16 * unit + 8 * outer_half(i);
      const int k_offset = k + 8 * k_half(i);
      u32 two;
      if constexpr (Side::transposed) {
        two = data.bytes[Data::offset(first_k + pair, k_offset, line + across)] |
              data.bytes[Data::offset(first_k + pair + 1, k_offset, line + across)] << 8;
      } else {
        // The swizzle leaves the 16 bytes of a piece together.
        const int byte = k_offset * Data::bits / 8;
        const u32 place = Data::offset(line, across, (first_k + pair) * Data::bits / 8 + byte / 16 * 16);
        two = *reinterpret_cast<const Choose<Data::bits == 4, u8, u16>*>(data.bytes + place + byte % 16);
      }
      registers[unit][i] = two;
    }
  }

  // A lane's sums are of the rows that it holds of A, but of other columns than it holds of B.
  template <class Scales>
  void load_scales(const Scales& scales, int outer, int k) {
    constexpr bool by_column = !is_a && Side::scaling == Scaling::sums;
    outer += by_column ? lane_index() % 4 * 2 : lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2 * Units; ++i) {
      scales_[i / 2][i % 2][0] = scales.at(outer + 8 * i, k);
      if constexpr (by_column) scales_[i / 2][i % 2][1] = scales.at(outer + 8 * i + 1, k);
    }
  }

  u32 scales_[Units][2][2];
};

}  // namespace kiln
