// The two products of attention for one warp, and the registers that they work on. The warp has
// Config::strips strips of 16 rows, which share each fragment of K and V.
#pragma once

#include "attention/sm80/forward_shared.cuh"
#include "ptx/mma.cuh"

namespace kiln {

template <class Config>
class MmaAttentionProducts {
 public:
  using Shared = MmaAttentionShared<Config>;
  using Element = typename Config::Element;
  static constexpr int strips = Config::strips;

  MmaAttentionProducts(const Shared& shared, int warp) : shared_(shared), first_row_(16 * strips * warp) {}

  void hold_queries() {
#pragma unroll
    for (int step = 0; step < head_steps; ++step) load_queries(step);
  }

  // scores = Q K^T.
  void take_scores(int stage) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < strips * Config::tile_n / 2; ++i) scores[i % strips][i / strips] = 0;
#pragma unroll
    for (int step = 0; step < head_steps; ++step) {
      if constexpr (!Config::holds_queries) load_queries(step);
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += 16) {
        u32 k[4];
        ldmatrix(place(shared_.keys[stage], key, 32 * step, lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16), k);
#pragma unroll
        for (int strip = 0; strip < strips; ++strip)
          mma_pair<Element>(scores[strip] + key / 2, queries_[step][strip], k);
      }
    }
  }

  // values += weights V.
  void add_values(int stage) {
    if constexpr (sizeof(Element) == 2) {
      add_wide_values(shared_.values[stage]);
    } else {
      add_narrow_values(shared_.values[stage]);
    }
  }

  float scores[strips][Config::tile_n / 2];
  u32 weights[strips][Config::tile_n / 4];  // in pairs
  float values[strips][Config::value_columns / 2] = {};

 private:
  static constexpr int head_steps = divide_up(Config::head_size, mma_k<Element>);

  // A lane's address for an ldmatrix at (row, byte). The swizzle repeats every 8 rows, so a few registers
  // serve the whole tile.
  template <class Tile>
  static u32 place(const Tile& tile, int row, int byte, int lane_row, int lane_byte) {
    constexpr int width = Tile::box_bytes / Tile::rows;
    return tile.box_address(byte / width, row) + (swizzle<width>(lane_row, lane_byte) ^ byte % width);
  }

  void load_queries(int step) {
    const int lane = lane_index();
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      ldmatrix(place(shared_.queries, 16 * strip, 32 * step, first_row_ + lane % 16, lane / 16 * 16),
               queries_[step][strip]);
    }
  }

  void add_wide_values(const auto& tile) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < Config::tile_n; key += 16) {
#pragma unroll
      for (int column = 0; column < Config::value_size; column += 16) {
        u32 v[4];
        ldmatrix<true>(place(tile, key, 2 * column, lane % 16, lane / 16 * 16), v);
#pragma unroll
        for (int strip = 0; strip < strips; ++strip)
          mma_pair<Element>(values[strip] + column / 2, weights[strip] + key / 4, v);
      }
    }
  }

  // An FP8 operand has four adjacent keys in a register, where a lane has the weights of keys 2i, 2i + 1,
  // 2i + 8 and 2i + 9. But the order of a sum is free, and ldmatrix transposes V into just that order, for
  // two columns at once. So the weights stay in their lanes, and a lane ends with four adjacent columns.
  void add_narrow_values(const auto& tile) {
#pragma unroll
    for (int column = 0; column < Config::value_size; column += 16) {
      // FP8 tensor cores may add with too few bits for a long row. Then each block has a sum of its own.
      float sums[strips][8];
      const auto value_of = [&](int i) -> float& {
        return values[i / 8][column / 2 + i % 2 * 4 + (i & 2) + i / 4 % 2];
      };
#pragma unroll
      for (int i = 0; i < 8 * strips; ++i) sums[i / 8][i % 8] = Config::promotes ? 0 : value_of(i);
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += 32) {
        u32 v[4];
        ldmatrix<true>(place(tile, key, column, lane_index(), 0), v);
        const u32 even_then_odd[4] = {__byte_perm(v[0], v[1], 0x6420), __byte_perm(v[2], v[3], 0x6420),
                                      __byte_perm(v[0], v[1], 0x7531), __byte_perm(v[2], v[3], 0x7531)};
#pragma unroll
        for (int strip = 0; strip < strips; ++strip) {
          const u32* pairs = weights[strip] + key / 4;
          const u32 p[4] = {pairs[0] | pairs[2] << 16, pairs[1] | pairs[3] << 16, pairs[4] | pairs[6] << 16,
                            pairs[5] | pairs[7] << 16};
          mma_pair<Element>(sums[strip], p, even_then_odd);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * strips; ++i)
        value_of(i) = Config::promotes ? value_of(i) + sums[i / 8][i % 8] : sums[i / 8][i % 8];
    }
  }

  const Shared& shared_;
  int first_row_;
  u32 queries_[head_steps][strips][4];
};

}  // namespace kiln
