// The two GEMMs of attention for one warp, and their accumulators. The warp has Config::m_tiles MMA tiles of
// 16 rows, which share each fragment of K and V.
#pragma once

#include "attention/sm80/forward_loads.cuh"
#include "ptx/mma.cuh"

namespace kiln {

template <class Config>
class MmaAttentionGemms {
 public:
  using Shared = MmaAttentionShared<Config>;
  using Element = typename Config::Element;
  static constexpr int m_tiles = Config::m_tiles;

  MmaAttentionGemms(const Shared& shared, int warp) : shared_(shared), first_row_(16 * m_tiles * warp) {}

  void load_q_fragments() {
#pragma unroll
    for (int step = 0; step < head_steps; ++step) load_q_step(step);
  }

  // S = Q K^T.
  void compute_qk(int stage) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < m_tiles * Config::tile_n / 2; ++i) s[i % m_tiles][i / m_tiles] = 0;
#pragma unroll
    for (int step = 0; step < head_steps; ++step) {
      if constexpr (!Config::q_in_registers) load_q_step(step);
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += 16) {
        u32 k[4];
        ldmatrix(place(shared_.k[stage], key, 32 * step, lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16), k);
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
          mma_pair<Element>(s[m_tile] + key / 2, q_fragments_[step][m_tile], k);
      }
    }
  }

  // O += P V.
  void add_pv(int stage) {
    if constexpr (sizeof(Element) == 2) {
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

  // A lane's address for an ldmatrix at (row, byte). The swizzle repeats every 8 rows, so a few registers
  // serve the whole tile.
  template <class Tile>
  static u32 place(const Tile& tile, int row, int byte, int lane_row, int lane_byte) {
    constexpr int width = Tile::box_bytes / Tile::rows;
    return tile.box_address(byte / width, row) + (swizzle<width>(lane_row, lane_byte) ^ byte % width);
  }

  void load_q_step(int step) {
    const int lane = lane_index();
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile) {
      ldmatrix(place(shared_.q, 16 * m_tile, 32 * step, first_row_ + lane % 16, lane / 16 * 16),
               q_fragments_[step][m_tile]);
    }
  }

  void add_pv_16bit(const auto& tile) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < Config::tile_n; key += 16) {
#pragma unroll
      for (int column = 0; column < Config::value_size; column += 16) {
        u32 v[4];
        ldmatrix<true>(place(tile, key, 2 * column, lane % 16, lane / 16 * 16), v);
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
          mma_pair<Element>(o[m_tile] + column / 2, p[m_tile] + key / 4, v);
      }
    }
  }

  // An FP8 operand has four adjacent keys in a register, where a lane has P for keys 2i, 2i + 1,
  // 2i + 8 and 2i + 9. But the order of a sum is free, and ldmatrix transposes V into just that order, for
  // two columns at once. So P stays in its lanes, and a lane ends with four adjacent columns.
  void add_pv_fp8(const auto& tile) {
#pragma unroll
    for (int column = 0; column < Config::value_size; column += 16) {
      // FP8 tensor cores may add with too few bits for a long row. Then each block has a sum of its own.
      float sums[m_tiles][8];
      const auto o_of = [&](int i) -> float& {
        return o[i / 8][column / 2 + i % 2 * 4 + (i & 2) + i / 4 % 2];
      };
#pragma unroll
      for (int i = 0; i < 8 * m_tiles; ++i) sums[i / 8][i % 8] = Config::promotes ? 0 : o_of(i);
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += 32) {
        u32 v[4];
        ldmatrix<true>(place(tile, key, column, lane_index(), 0), v);
        const u32 even_then_odd[4] = {__byte_perm(v[0], v[1], 0x6420), __byte_perm(v[2], v[3], 0x6420),
                                      __byte_perm(v[0], v[1], 0x7531), __byte_perm(v[2], v[3], 0x7531)};
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile) {
          const u32* pairs = p[m_tile] + key / 4;
          const u32 a[4] = {pairs[0] | pairs[2] << 16, pairs[1] | pairs[3] << 16, pairs[4] | pairs[6] << 16,
                            pairs[5] | pairs[7] << 16};
          mma_pair<Element>(sums[m_tile], a, even_then_odd);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * m_tiles; ++i)
        o_of(i) = Config::promotes ? o_of(i) + sums[i / 8][i % 8] : sums[i / 8][i % 8];
    }
  }

  const Shared& shared_;
  int first_row_;
  u32 q_fragments_[head_steps][m_tiles][4];
};

}  // namespace kiln
