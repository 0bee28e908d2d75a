// The two GEMMs of attention for one warp, and their accumulators. The warp has Config::m_tiles MMA tiles of
// 16 rows, which share each fragment of K and V.
//
// No thread can hold its part of an O that is 512 wide. Then Config::value_slices warps compute the same S,
// and each a slice of O.
#pragma once

#include "attention/sm80/forward_loads.cuh"
#include "ptx/mma.cuh"
#include "ptx/scaled_mma.cuh"
#include "tile/widen.cuh"

namespace kiln {

template <class Config>
class MmaAttentionGemms {
 public:
  using Shared = MmaAttentionShared<Config>;
  using Element = typename Config::Element;
  static constexpr int m_tiles = Config::m_tiles;

  MmaAttentionGemms(const Shared& shared, int warp)
      : shared_(shared),
        first_row_(16 * m_tiles * (warp / Config::value_slices)),
        slice_(warp % Config::value_slices) {}

  void load_q_fragments() {
#pragma unroll
    for (int step = 0; step < head_steps; ++step) load_step(shared_.q, step, q_fragments_[step]);
  }

  // S = Q K^T, plus qv V^T.
  void compute_qk(int stage) {
#pragma unroll
    for (int i = 0; i < m_tiles * Config::tile_n / 2; ++i) s[i % m_tiles][i / m_tiles] = 0;
    if constexpr (widens) {
      add_widened_scores<Config::head_size>(shared_.q, shared_.k[stage]);
      if constexpr (Config::has_qv) add_widened_scores<Config::value_size>(shared_.qv[0], shared_.v[stage]);
    } else {
#pragma unroll
      for (int step = 0; step < head_steps; ++step) {
        if constexpr (!Config::q_in_registers) load_step(shared_.q, step, q_fragments_[step]);
        add_scores(q_fragments_[step], shared_.k[stage], step);
      }
      if constexpr (Config::has_qv) {
#pragma unroll
        for (int step = 0; step < divide_up(Config::value_size, mma_k<Element>); ++step) {
          Fragments qv;
          load_step(shared_.qv[0], step, qv);
          add_scores(qv, shared_.v[stage], step);
        }
      }
    }
  }

  // O += P V.
  void add_pv(int stage) {
    if constexpr (sizeof(typename Config::ElementKv) == 2) {
      add_pv_16bit(shared_.v[stage]);
    } else {
      add_pv_fp8(shared_.v[stage]);
    }
  }

  float s[m_tiles][Config::tile_n / 2];
  u32 p[m_tiles][Config::tile_n / 4];  // in pairs
  float o[m_tiles][Config::value_columns / 2] = {};

 private:
  static constexpr int head_steps = divide_up(Config::head_size, mma_k<Element>);
  static constexpr int slice_size = Config::value_size / Config::value_slices;
  // An FP8 cache under 16-bit queries.
  static constexpr bool widens = !is_same<Element, typename Config::ElementKv>;
  using Fragments = u32[m_tiles][4];

  // A lane's address for an ldmatrix at (row, byte). The swizzle repeats every 8 rows, so a few registers
  // serve the whole tile.
  template <class Tile>
  static u32 place(const Tile& tile, int row, int byte, int lane_row, int lane_byte) {
    constexpr int width = Tile::box_bytes / Tile::rows;
    return tile.box_address(byte / width, row) + (swizzle<width>(lane_row, lane_byte) ^ byte % width);
  }

  // From V's first column to this warp's. A slice is whole boxes.
  template <class Tile>
  u32 slice_offset(const Tile&) const {
    return slice_ * (Tile::boxes / Config::value_slices * Tile::box_bytes);
  }

  void load_step(const auto& queries, int step, Fragments& fragments) const {
    const int lane = lane_index();
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
      ldmatrix(place(queries, 16 * m_tile, 32 * step, first_row_ + lane % 16, lane / 16 * 16),
               fragments[m_tile]);
  }

  static void multiply(float* sum, const u32* a, const u32 (&b)[4]) {
    if constexpr (Config::scaled_mma) {
      scaled_mma<Element, Element>(sum, a, b[0], b[1]);
      scaled_mma<Element, Element>(sum + 4, a, b[2], b[3]);
    } else {
      mma_pair<Element>(sum, a, b);
    }
  }

  // 32 bytes of 16 keys.
  static void load_keys(const auto& keys, int key, int step, u32 (&k)[4]) {
    const int lane = lane_index();
    ldmatrix(place(keys, key, 32 * step, lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16), k);
  }

  void add_scores(const Fragments& queries, const auto& keys, int step) {
#pragma unroll
    for (int key = 0; key < Config::tile_n; key += 16) {
      u32 k[4];
      load_keys(keys, key, step, k);
#pragma unroll
      for (int m_tile = 0; m_tile < m_tiles; ++m_tile) multiply(s[m_tile] + key / 2, queries[m_tile], k);
    }
  }

  // Two registers of four FP8 elements become the B operands of 16 columns.
  static void widen_operands(u32 first, u32 second, u32 (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      b[i] = widen_pair<Element, e4m3>((i < 2 ? first : second) >> i % 2 * 16 & 0xffff);
  }

  // ldmatrix gives a lane four adjacent FP8 elements of every 16. The order of a sum is free, so it reads the
  // same four of each query.
  template <int HeadSize>
  void add_widened_scores(const auto& queries, const auto& keys) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < divide_up(HeadSize, 32); ++step) {
      Fragments q[2];
#pragma unroll
      for (int i = 0; i < 4 * m_tiles; ++i) {
        const int m_tile = i / 4, half = i / 2 % 2, lower = i % 2;
        const uint2 four = queries.template element<uint2>(first_row_ + 16 * m_tile + 8 * lower + lane / 4,
                                                           32 * step + 16 * half + lane % 4 * 4);
        q[half][m_tile][lower] = four.x;
        q[half][m_tile][2 + lower] = four.y;
      }
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += 16) {
        u32 narrow[4];
        load_keys(keys, key, step, narrow);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          u32 k[4];
          widen_operands(narrow[half], narrow[2 + half], k);
#pragma unroll
          for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
            mma_pair<Element>(s[m_tile] + key / 2, q[half][m_tile], k);
        }
      }
    }
  }

  void add_pv_16bit(const auto& tile) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < Config::tile_n; key += 16) {
#pragma unroll
      for (int column = 0; column < slice_size; column += 16) {
        u32 v[4];
        ldmatrix<true>(place(tile, key, 2 * column, lane % 16, lane / 16 * 16) + slice_offset(tile), v);
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
          mma_pair<Element>(o[m_tile] + column / 2, p[m_tile] + key / 4, v);
      }
    }
  }

  // An FP8 operand has four adjacent keys in a register, where a lane has P for keys 2i, 2i + 1, 2i + 8 and
  // 2i + 9. But the order of a sum is free, so P stays in its lanes, and 32 keys of V are loaded in that
  // order. The ldmatrix of 16-bit elements gives it for two columns at once: a lane ends with four adjacent
  // columns.
  void load_fp8_values(const auto& tile, int key, int column, u32 (&b)[4]) const {
    const int lane = lane_index();
    u32 v[4];
    if constexpr (Config::columns_in_fours) {
      ldmatrix<true>(place(tile, key, column, lane, 0) + slice_offset(tile), v);
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i] = __byte_perm(v[i % 2 * 2], v[i % 2 * 2 + 1], i < 2 ? 0x6420 : 0x7531);
    } else {
      const int row = lane / 16 * 16 + lane / 2 % 2 * 8 + lane / 4 % 4 * 2 + lane % 2;
      ldmatrix_transposed_bytes(place(tile, key, column, row, 0) + slice_offset(tile), v);
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i] = v[i % 2 * 2 + i / 2];
    }
  }

  void add_pv_fp8(const auto& tile) {
#pragma unroll
    for (int column = 0; column < slice_size; column += 16) {
      // FP8 tensor cores may add with too few bits for a long row. Then each block has a sum of its own.
      float sums[m_tiles][8];
      const auto o_of = [&](int i) -> float& {
        return o[i / 8][column / 2 + (Config::columns_in_fours ? i % 2 * 4 + (i & 2) + i / 4 % 2 : i % 8)];
      };
#pragma unroll
      for (int i = 0; i < 8 * m_tiles; ++i) sums[i / 8][i % 8] = Config::promotes ? 0 : o_of(i);
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += 32) {
        u32 v[4];
        load_fp8_values(tile, key, column, v);
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile) add_32_keys(sums[m_tile], p[m_tile] + key / 4, v);
      }
#pragma unroll
      for (int i = 0; i < 8 * m_tiles; ++i)
        o_of(i) = Config::promotes ? o_of(i) + sums[i / 8][i % 8] : sums[i / 8][i % 8];
    }
  }

  static void add_32_keys(float* sums, const u32* pairs, const u32 (&values)[4]) {
    if constexpr (widens) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 v[4];
        widen_operands(values[half], values[2 + half], v);
        mma_pair<Element>(sums, pairs + 4 * half, v);
      }
    } else {
      const u32 a[4] = {pairs[0] | pairs[2] << 16, pairs[1] | pairs[3] << 16, pairs[4] | pairs[6] << 16,
                        pairs[5] | pairs[7] << 16};
      multiply(sums, a, values);
    }
  }

  const Shared& shared_;
  int first_row_, slice_;
  Fragments q_fragments_[head_steps];
};

}  // namespace kiln
