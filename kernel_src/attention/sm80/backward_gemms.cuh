// The GEMMs of attention's backward pass, each for one warp.
#pragma once

#include "attention/sm80/backward_loads.cuh"
#include "ptx/global.cuh"
#include "ptx/mma.cuh"

namespace kiln {

// Loads 16 x 16 fragments of a tile, whose four registers go down first, or else across.
template <bool DownFirst, bool Transposed, class Tile>
class FragmentReader {
 public:
  // Fragments are counted from here. The column is a multiple of 32.
  explicit FragmentReader(const Tile& tile, int first_row = 0, unsigned first_column = 0) {
    const int lane = lane_index();
    first_ = tile.address(first_row + (DownFirst ? lane % 16 : lane / 16 * 8 + lane % 8),
                          first_column + (DownFirst ? lane / 16 : lane / 8 % 2) * 8);
    // Otherwise the compiler takes the address apart, and keeps the parts in registers for the whole main
    // loop.
    fence_operand(first_);
  }

  void load(int row, int column, u32 (&fragment)[4]) const {
    ldmatrix<Transposed>((first_ ^ column % 64 * 2) + 16 * Tile::step_to(row, column / 64 * 64), fragment);
  }

 private:
  u32 first_;
};

// A warp's Config::m_tiles MMA tiles of 16 rows, which share each fragment of the streamed operand.
template <class Config>
struct MmaBackwardGemms {
  using Element = typename Config::Element;
  static constexpr int m_tiles = Config::m_tiles;
  static constexpr int fragments = Config::tile_n / 16;
  using Scores = float[m_tiles][Config::tile_n / 2];
  using Operand = u32[m_tiles][fragments][4];

  // s += resident streamed^T: S or dP.
  template <int HeadSize, class Resident, class Streamed>
  static void add_scores(Scores& s, const Resident& resident, int first_row, const Streamed& streamed) {
    const FragmentReader<true, false, Resident> rows(resident, first_row);
    const FragmentReader<false, false, Streamed> columns(streamed);
#pragma unroll
    for (int k_step = 0; k_step < HeadSize; k_step += 16) {
      u32 a[m_tiles][4];
#pragma unroll
      for (int m_tile = 0; m_tile < m_tiles; ++m_tile) rows.load(16 * m_tile, k_step, a[m_tile]);
#pragma unroll
      for (int fragment = 0; fragment < fragments; ++fragment) {
        u32 b[4];
        columns.load(16 * fragment, k_step, b);
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
          mma_pair<Element>(s[m_tile] + 8 * fragment, a[m_tile], b);
      }
    }
  }

  // sums += operand streamed: dV from P, or dK or dQ from dS.
  template <int HeadSize, int Count, class Streamed>
  static void add_gradient(float (&sums)[m_tiles][Count], const Operand& operand, const Streamed& streamed) {
    const FragmentReader<true, true, Streamed> reader(streamed);
#pragma unroll
    for (int fragment = 0; fragment < fragments; ++fragment) {
#pragma unroll
      for (int column = 0; column < HeadSize; column += 16) {
        u32 b[4];
        reader.load(16 * fragment, column, b);
#pragma unroll
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
          mma_pair<Element>(sums[m_tile] + column / 2, operand[m_tile][fragment], b);
      }
    }
  }

  // Adds K^T dS^T to a slot of dQ's accumulator. Four warps share it out, in pieces of 32 columns by 1 /
  // Config::dq_query_splits of the queries.
  static void add_dq(const MmaBackwardShared<Config>& shared, int warp, float* slot) {
    constexpr int width = fragments / Config::dq_query_splits;
#pragma unroll 1
    for (int piece = warp; piece < Config::dq_columns / 32 * Config::dq_query_splits; piece += 4) {
      const unsigned column = static_cast<unsigned>(piece) / Config::dq_query_splits * 32;
      const unsigned first_fragment = static_cast<unsigned>(piece) % Config::dq_query_splits * width;
      const FragmentReader<false, true, decltype(shared.resident.qk)> keys(shared.resident.qk, 0, column);
      float sums[2][8 * width] = {};
#pragma unroll
      for (int key = 0; key < 64 * m_tiles; key += 16) {
        u32 k[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) keys.load(key, 16 * half, k[half]);
#pragma unroll
        for (int fragment = 0; fragment < width; ++fragment) {
          u32 ds[4];
          ldmatrix<true>(
              shared_address(&shared.fragments[1][key / 16][first_fragment + fragment]) + 16 * lane_index(),
              ds);
#pragma unroll
          for (int half = 0; half < 2; ++half) mma_pair<Element>(sums[half] + 8 * fragment, k[half], ds);
        }
      }
      float* first = slot + Config::DqLayout::index(16 * first_fragment, column) +
                     lane_index() * (Config::vector_atomics ? 4 : 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 8 * width; i += 4)
          add_fragment(first + Config::DqLayout::index(2 * i, 16 * half), sums[half] + i);
      }
    }
  }

 private:
  static void add_fragment(float* place, const float* four) {
    if constexpr (Config::vector_atomics) {
      add_atomically<4>(place, four);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) add_atomically<1>(place + 32 * i, four + i);
    }
  }
};

}  // namespace kiln
