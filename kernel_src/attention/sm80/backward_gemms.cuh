// The products of attention's backward pass, each for one warp.
#pragma once

#include "attention/sm80/backward_shared.cuh"
#include "ptx/global.cuh"
#include "ptx/mma.cuh"

namespace kiln {

// Loads 16 x 16 squares of a tile, whose four registers go down first, or else across.
template <bool DownFirst, bool Transposed, class Tile>
class SquareReader {
 public:
  // Squares are counted from here. The column is a multiple of 32.
  explicit SquareReader(const Tile& tile, int first_row = 0, unsigned first_column = 0) {
    const int lane = lane_index();
    first_ = tile.address(first_row + (DownFirst ? lane % 16 : lane / 16 * 8 + lane % 8),
                          first_column + (DownFirst ? lane / 16 : lane / 8 % 2) * 8);
    // Or else the compiler takes the address apart, and keeps the parts in registers for the whole main loop.
    fence_operand(first_);
  }

  void load(int row, int column, u32 (&square)[4]) const {
    ldmatrix<Transposed>((first_ ^ column % 64 * 2) + 16 * Tile::step_to(row, column / 64 * 64), square);
  }

 private:
  u32 first_;
};

// A warp's Config::strips strips of 16 rows, which share each square of the streamed operand.
template <class Config>
struct MmaBackwardProducts {
  using Element = typename Config::Element;
  static constexpr int strips = Config::strips;
  static constexpr int squares = Config::tile_n / 16;
  using Scores = float[strips][Config::tile_n / 2];
  using Rounded = u32[strips][squares][4];

  // scores += held streamed^T.
  template <int HeadSize, class Held, class Streamed>
  static void add_scores(Scores& scores, const Held& held, int first_row, const Streamed& streamed) {
    const SquareReader<true, false, Held> rows(held, first_row);
    const SquareReader<false, false, Streamed> columns(streamed);
#pragma unroll
    for (int depth = 0; depth < HeadSize; depth += 16) {
      u32 a[strips][4];
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) rows.load(16 * strip, depth, a[strip]);
#pragma unroll
      for (int square = 0; square < squares; ++square) {
        u32 b[4];
        columns.load(16 * square, depth, b);
#pragma unroll
        for (int strip = 0; strip < strips; ++strip)
          mma_pair<Element>(scores[strip] + 8 * square, a[strip], b);
      }
    }
  }

  // sums += rounded streamed.
  template <int HeadSize, int Count, class Streamed>
  static void add_gradient(float (&sums)[strips][Count], const Rounded& rounded, const Streamed& streamed) {
    const SquareReader<true, true, Streamed> reader(streamed);
#pragma unroll
    for (int square = 0; square < squares; ++square) {
#pragma unroll
      for (int column = 0; column < HeadSize; column += 16) {
        u32 b[4];
        reader.load(16 * square, column, b);
#pragma unroll
        for (int strip = 0; strip < strips; ++strip)
          mma_pair<Element>(sums[strip] + column / 2, rounded[strip][square], b);
      }
    }
  }

  // Adds K^T dS^T to a slot's sums of dQ. Four warps share it out, in pieces of 32 columns by 1 /
  // Config::query_parts of the queries.
  static void add_query_sums(const MmaBackwardShared<Config>& shared, int warp, float* slot) {
    constexpr int width = squares / Config::query_parts;
#pragma unroll 1
    for (int piece = warp; piece < Config::sum_columns / 32 * Config::query_parts; piece += 4) {
      const unsigned column = static_cast<unsigned>(piece) / Config::query_parts * 32;
      const unsigned first_square = static_cast<unsigned>(piece) % Config::query_parts * width;
      const SquareReader<false, true, decltype(shared.held.scoring)> keys(shared.held.scoring, 0, column);
      float sums[2][8 * width] = {};
#pragma unroll
      for (int key = 0; key < 64 * strips; key += 16) {
        u32 k[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) keys.load(key, 16 * half, k[half]);
#pragma unroll
        for (int square = 0; square < width; ++square) {
          u32 slopes[4];
          ldmatrix<true>(
              shared_address(&shared.squares[1][key / 16][first_square + square]) + 16 * lane_index(),
              slopes);
#pragma unroll
          for (int half = 0; half < 2; ++half) mma_pair<Element>(sums[half] + 8 * square, k[half], slopes);
        }
      }
      float* first =
          slot + Config::Sums::index(16 * first_square, column) + lane_index() * (Config::adds_fours ? 4 : 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 8 * width; i += 4)
          add_fragment(first + Config::Sums::index(2 * i, 16 * half), sums[half] + i);
      }
    }
  }

 private:
  static void add_fragment(float* place, const float* four) {
    if constexpr (Config::adds_fours) {
      add_atomically<4>(place, four);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) add_atomically<1>(place + 32 * i, four + i);
    }
  }
};

}  // namespace kiln
