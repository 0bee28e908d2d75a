// The shared memory of Hopper's kernel for attention's backward pass, through which its warps pass
// everything.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/sm90/work_queue.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// What the math warps need to know of a streamed block.
struct alignas(16) BlockHeader {
  int first_column;
  int slot;  // of the workspace, if the columns are queries
  int is_masked;
  int closes_tile;
};

// Each side has a `scoring` operand, Q or K, and a `valued` one, dO or V.
template <class Config>
struct BackwardShared {
  using Element = typename Config::Element;
  static constexpr int rows = 64 * Config::groups;
  static constexpr int math_warps = 4 * Config::groups;
  static constexpr int queue_slots = 3;

  // TMA fills the columns past a head's size with zeros.
  template <int Rows, int Size>
  using Tile = SharedTile<Element, Rows, divide_up(Size, 64) * 64>;
  using HeldScoring = Tile<rows, Config::head_size>;
  using HeldValued = Tile<rows, Config::value_size>;
  using StreamedScoring = Tile<Config::tile_n, Config::head_size>;
  using StreamedValued = Tile<Config::tile_n, Config::value_size>;
  using SlopeTile = Tile<Config::tile_n, rows>;  // queries by keys

  // The two warpgroups share a block's dQ by its columns, or by its queries if it is only 64 wide.
  static constexpr bool shares_columns = Config::head_size > 64;
  static constexpr int share_queries = shares_columns ? Config::tile_n : Config::tile_n / 2;
  static_assert(!Config::adds_dq || (Config::groups == 2 && Config::head_size <= 128));

  template <class T, int Count>
  struct Several {
    T& operator[](int i) { return items[i]; }
    T items[Count];
  };
  template <class T>
  struct Several<T, 0> {};

  void init() {
    queue.init(1, math_warps + 2);
    held_ring.init(Config::sums_scoring ? 2 : 1, Config::groups);
    // Each warp reads the header and the statistics for itself.
    scoring_ring.init(1, math_warps);
    valued_ring.init(1, Config::groups);
    for (Mbarrier& barrier : ragged) barrier.init(1);
    tile_streamed.init(1);
    fence_mbarrier_init();
  }

  HeldScoring held_scoring[Config::held_stages];
  [[no_unique_address]] Several<HeldValued, Config::sums_scoring ? Config::held_stages : 0> held_valued;
  StreamedScoring scoring[Config::scoring_stages];
  StreamedValued valued[Config::valued_stages];
  [[no_unique_address]] Several<SlopeTile, Config::adds_dq ? 2 : 0> slopes;
  [[no_unique_address]] Several<float[16 * share_queries], Config::adds_dq ? math_warps : 0> dq_shares;
  [[no_unique_address]] Several<Statistics<Config::tile_n>, Config::holds_keys ? Config::scoring_stages : 0>
      statistics;

  BlockHeader headers[Config::scoring_stages];
  BackwardWork work[queue_slots];
  Pipeline<queue_slots> queue;
  Pipeline<Config::held_stages> held_ring;
  Pipeline<Config::scoring_stages> scoring_ring;
  Pipeline<Config::valued_stages> valued_ring;
  Mbarrier ragged[3];      // one for each loading warp
  Mbarrier tile_streamed;  // the last block of a tile has begun to load
};

}  // namespace kiln
