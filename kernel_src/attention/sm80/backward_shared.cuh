// The shared memory of the mma.sync backward kernel.
#pragma once

#include "attention/backward_work.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// A block holds rows of the score matrix, and streams its columns: keys and then queries, or the reverse.
template <class Config>
struct MmaBackwardShared {
  static constexpr int rows = 64 * Config::strips;
  static constexpr int columns = Config::tile_n;

  // The columns past a head's size hold zeros.
  template <int Rows, int HeadSize>
  using Tile = SharedTile<typename Config::Element, Rows, divide_up(HeadSize, 64) * 64>;

  template <int Rows>
  struct Side {
    Tile<Rows, Config::head_size> scoring;  // Q or K
    Tile<Rows, Config::value_size> valued;  // dO or V
  };

  // A 16 x 16 square of the score matrix, as the operand that a warp holds in registers.
  struct Square {
    u32 words[128];
  };

  Side<rows> held;
  Side<columns> streamed[2];
  // P, with each lane's four registers together; then, where dQ is added here, dS with each register's 32
  // lanes together, which is how ldmatrix reads an 8 x 8 matrix.
  Square squares[Config::adds_dq ? 2 : 1][rows / 16][columns / 16];
  Statistics<columns> statistics[2];  // of streamed queries
  BackwardWork work;                  // here, it takes no registers from the main loop
};

}  // namespace kiln
