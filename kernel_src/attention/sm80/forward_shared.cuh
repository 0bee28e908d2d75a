// The shared memory of the mma.sync attention kernel.
#pragma once

#include "attention/work.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

template <class Config>
struct MmaAttentionShared {
  using Element = typename Config::Element;

  // The columns past a head's size hold zeros.
  static constexpr int row_bytes(int head_size) { return divide_up(head_size * sizeof(Element), 64) * 64; }
  template <int Rows, int HeadSize>
  using Tile = SharedTile<Element, Rows, row_bytes(HeadSize) / sizeof(Element),
                          row_bytes(HeadSize) % 128 == 0 ? 128 : 64>;

  alignas(1024) Tile<64 * Config::groups, Config::head_size> queries;
  Tile<Config::tile_n, Config::head_size> keys[Config::stages];
  Tile<Config::tile_n, Config::value_size> values[Config::stages];
  Work work;  // here, it takes no registers from the main loop
};

}  // namespace kiln
