// The shared memory of Hopper's attention kernel, through which its warps pass everything.
#pragma once

#include "attention/sm90/work_queue.cuh"
#include "attention/work.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

template <class Config>
struct AttentionShared {
  using Element = typename Config::Element;
  using Value = typename Config::Value;  // as it is loaded

  static constexpr int math_warps = 4 * Config::groups;
  // The loading warpgroup: one warp finds work and loads Q, and two load K and V. With FP8 values, one loads
  // both and two widen V.
  static constexpr int helper_warps = Config::widens ? 4 : 3;
  // One tile is being stored, one computed, and the next loaded.
  static constexpr int queue_slots = 3;

  // TMA fills the columns past a head's size with zeros.
  template <class Type, int Rows, int HeadSize>
  using Heads = SharedTile<Type, Rows, divide_up(HeadSize, 128 / sizeof(Type)) * 128 / sizeof(Type)>;
  using QueryTile = Heads<Element, 64 * Config::groups, Config::head_size>;
  using KeyTile = Heads<Element, Config::tile_n, Config::head_size>;
  using ValueTile = Heads<Value, Config::tile_n, Config::value_size>;
  // FP8 values are widened to f16. wgmma could take them only transposed, would need the weights in FP8 too,
  // and would add with too few bits for a long row; mending that costs more than the faster product gains.
  using WideTile = Heads<f16, Config::tile_n, Config::value_size>;

  void init() {
    queue.init(1, math_warps + helper_warps - 1);
    query_ring.init(1, Config::groups);
    key_ring.init(1, Config::groups);
    value_ring.init(1, Config::widens ? 2 : Config::groups);
    wide_ring.init(2, Config::groups);
    ragged_values.init(1);
    fence_mbarrier_init();
  }

  // The values as the tensor cores read them.
  const auto& operand_values(int slot) const {
    if constexpr (Config::widens) {
      return wide_values[slot];
    } else {
      return values[slot];
    }
  }
  Pipeline<Config::stages>& operand_ring() { return Config::widens ? wide_ring : value_ring; }

  QueryTile queries[Config::query_stages];
  KeyTile keys[Config::stages];
  ValueTile values[Config::stages];
  Choose<Config::widens, WideTile, u8> wide_values[Config::stages];

  Work work[queue_slots];
  Pipeline<queue_slots> queue;
  Pipeline<Config::query_stages> query_ring;
  Pipeline<Config::stages> key_ring;
  Pipeline<Config::stages> value_ring;
  Pipeline<Config::stages> wide_ring;
  Mbarrier ragged_values;
};

}  // namespace kiln
