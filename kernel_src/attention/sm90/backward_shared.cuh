// The shared memory of Hopper's kernel for attention's backward pass, through which its warps pass
// everything.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/sm90/staged_bias.cuh"
#include "attention/sm90/work_queue.cuh"
#include "tile/several.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// What the consumers need to know of a streamed block.
struct alignas(16) BlockHeader {
  int first_column;
  int slot;  // of the workspace, if the columns are queries
  int is_masked;
  int closes_tile;
};

// The resident and the streamed side each have an operand of S (`qk`: Q or K) and one of dP (`vdo`: V or dO).
template <class Config>
struct BackwardShared {
  using Element = typename Config::Element;
  static constexpr int rows = 64 * Config::warpgroups;
  static constexpr int consumer_warps = 4 * Config::warpgroups;
  static constexpr int queue_slots = 3;

  // TMA fills the columns past a head's size with zeros.
  template <int Rows, int Size>
  using Tile = SharedTile<Element, Rows, divide_up(Size, 64) * 64>;
  using ResidentQK = Tile<rows, Config::head_size>;
  using ResidentVdO = Tile<rows, Config::value_size>;
  using StreamedQK = Tile<Config::tile_n, Config::head_size>;
  using StreamedVdO = Tile<Config::tile_n, Config::value_size>;
  using DsTile = Tile<Config::tile_n, rows>;  // queries by keys

  // The two warpgroups split a block's dQ by its columns, or by its queries if it is only 64 wide.
  static constexpr bool splits_dq_columns = Config::head_size > 64;
  static constexpr int dq_queries = splits_dq_columns ? Config::tile_n : Config::tile_n / 2;
  static_assert(!Config::adds_dq || (Config::warpgroups == 2 && Config::head_size <= 128));

  void init() {
    queue.init(1, consumer_warps + 2);
    resident_pipeline.init(Config::computes_dqk ? 2 : 1, Config::warpgroups);
    // Each warp reads the header and the RowStats for itself.
    qk_pipeline.init(1, consumer_warps);
    vdo_pipeline.init(1, Config::warpgroups);
    for (Mbarrier& barrier : ragged) barrier.init(1);
    tile_streamed.init(1);
    fence_mbarrier_init();
  }

  ResidentQK resident_qk[Config::resident_stages];
  [[no_unique_address]] Several<ResidentVdO, Config::computes_dqk ? Config::resident_stages : 0> resident_vdo;
  StreamedQK streamed_qk[Config::qk_stages];
  StreamedVdO streamed_vdo[Config::vdo_stages];
  [[no_unique_address]] Several<DsTile, Config::adds_dq ? 2 : 0> ds;
  [[no_unique_address]] Several<float[16 * dq_queries], Config::adds_dq ? consumer_warps : 0> dq_staging;
  [[no_unique_address]] Several<RowStats<Config::tile_n>, Config::kv_resident ? Config::qk_stages : 0>
      row_stats;
  [[no_unique_address]] Several<StagedBias<Config, Config::kv_resident>,
                                Config::stages_bias ? consumer_warps : 0>
      bias;

  BlockHeader headers[Config::qk_stages];
  BackwardWork work[queue_slots];
  Pipeline<queue_slots> queue;
  Pipeline<Config::resident_stages> resident_pipeline;
  Pipeline<Config::qk_stages> qk_pipeline;
  Pipeline<Config::vdo_stages> vdo_pipeline;
  Mbarrier ragged[3];      // one for each producer warp
  Mbarrier tile_streamed;  // the last block of a tile has begun to load
};

}  // namespace kiln
