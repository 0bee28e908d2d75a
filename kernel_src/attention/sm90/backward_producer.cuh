// The three producer warps of Hopper's kernel for attention's backward pass.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace kiln {

// Rows past a sequence may hold anything, and P = 0 does not cancel a NaN. So if
// `Clears`, a tile that has such rows lands on a barrier of the warp's own, and they are cleared before it is
// published.
template <bool Clears, Reuse Expected>
class TileLoader {
 public:
  explicit TileLoader(Mbarrier& ragged) : ragged_(ragged) {}

  // One lane calls `also` with the barrier, to start copies of `more_bytes` in all.
  template <class Tile, class Also>
  void load(Tile& tile, const TensorMap& map, const Box<4>& box, int live_rows, Mbarrier& full,
            int more_bytes, Also also) {
    const bool is_ragged = Clears && live_rows < Tile::rows;
    if (elect_one()) {
      Mbarrier& landed = is_ragged ? ragged_ : full;
      also(landed);
      landed.arrive_expect_tx(sizeof(Tile) + more_bytes);
#pragma unroll
      for (int i = 0; i < Tile::boxes; ++i)
        tma_load<Expected>(tile.box_address(i), map, box.moved(i * Tile::box_columns), landed);
    }
    if (is_ragged) {
      ragged_.wait(phase_);
      phase_ ^= 1;
      tile.clear_rows_from(live_rows);
      arrive_as_warp(full);
    }
  }

  template <class Tile>
  void load(Tile& tile, const TensorMap& map, const Box<4>& box, int live_rows, Mbarrier& full) {
    load(tile, map, box, live_rows, full, 0, [](Mbarrier&) {});
  }

 private:
  Mbarrier& ragged_;
  int phase_ = 0;
};

template <class Config>
auto* dqk_row(const typename Config::Params& params, const RowIndex& at) {
  if constexpr (Config::kv_resident) {
    return Config::dk(params, at);
  } else {
    return Config::dq(params, at);
  }
}

// Rows that see nothing have no gradient.
template <class Config>
void clear_gradients(const typename Config::Params& params, const BackwardWork& work) {
  const auto clear = [](auto* row, int size) {
    constexpr int width = 16 / sizeof(*row);
#pragma unroll 1
    for (int column = lane_index() % 8 * width; column < size; column += 8 * width)
      store_if(true, row + column, {0, 0, 0, 0});
  };
#pragma unroll 1
  for (int row = work.rows.first + lane_index() / 8; row < work.rows.end; row += 4) {
    const auto at = row_index<Config>(work, row);
    if constexpr (Config::computes_dqk) clear(dqk_row<Config>(params, at), Config::head_size);
    if constexpr (Config::computes_dv) clear(Config::dv(params, at), Config::value_size);
  }
  __syncwarp();
}

// Schedules this block's tiles, queues them for the other warps, and loads their resident operands.
template <class Config>
void schedule_and_load_resident(const typename Config::Params& params, BackwardShared<Config>& shared) {
  using Shared = BackwardShared<Config>;
  const BackwardTileScheduler<Config, Config::kv_resident, Shared::rows, Config::tile_n> scheduler(params);
  WorkWriter<Shared> queue(shared);
  // A resident row reaches another row's result only through dQ.
  TileLoader<has_ragged_tiles<Config> && Config::adds_dq, Reuse::once> loader(shared.ragged[0]);
  PipelineState<Config::resident_stages> state;
  int phase = 0;

  for (unsigned index = blockIdx.x; index < scheduler.order().count();
       index = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(params.tile_counter, 1) : 0)) {
    BackwardWork work = scheduler[index];
    if (work.rows.empty()) continue;
    if (work.blocks.empty()) {
      clear_gradients<Config>(params, work);
      continue;
    }
    const int live_rows = work.rows.end - work.rows.first;
    if (Config::adds_dq && live_rows < Shared::rows) work.unmasked_blocks = {0, 0};
    queue.push(work);

    const auto at = row_index<Config>(work, work.rows.first);
    const Box<4> box{0, at.token, at.head, at.batch};
    // With one stage, the loads can start only just before they are needed, so they should come from L2.
    if (Config::resident_stages == 1 && index != blockIdx.x && elect_one()) {
      for (int i = 0; i < Shared::ResidentQK::boxes; ++i) tma_prefetch(params.resident_qk, box.moved(i * 64));
      if constexpr (Config::computes_dqk) {
        for (int i = 0; i < Shared::ResidentVdO::boxes; ++i)
          tma_prefetch(params.resident_vdo, box.moved(i * 64));
      }
    }
    state.wait_until_empty(shared.resident_pipeline);
    Mbarrier& full = shared.resident_pipeline.full[state.stage];
    loader.load(shared.resident_qk[state.stage], params.resident_qk, box, live_rows, full);
    if constexpr (Config::computes_dqk)
      loader.load(shared.resident_vdo[state.stage], params.resident_vdo, box, live_rows, full);
    state.advance();

    // Taking the next tile any sooner would unbalance the blocks.
    shared.tile_streamed.wait(phase);
    phase ^= 1;
  }
  queue.push(BackwardWork{});
}

// Loads one of the two streamed operands. Q or K brings the block's header and RowStats with it.
template <class Config, bool IsQK>
void load_streamed(const typename Config::Params& params, BackwardShared<Config>& shared) {
  TileLoader<has_ragged_tiles<Config>, Reuse::normal> loader(shared.ragged[IsQK ? 1 : 2]);
  PipelineState<IsQK ? Config::qk_stages : Config::vdo_stages> state;

  WorkReader<BackwardShared<Config>>(shared).for_each_block([&](const BackwardWork& work, int step) {
    // Under a causal mask all tiles see the last queries and the first keys. Starting there, they keep step,
    // and share their columns in L2.
    const int block = Config::kv_resident ? work.blocks.first + work.blocks.end - 1 - step : step;
    const int column = block * Config::tile_n;
    const int live_rows = work.mask.keys - column;
    const int heads = Config::kv_resident ? work.heads : 1;
#pragma unroll 1
    for (int head = 0; head < heads; ++head, state.advance()) {
      const Box<4> box{0, work.column_base + column, Config::kv_resident ? work.head + head : work.key_head,
                       batch_of<Config>(work)};
      if constexpr (IsQK) {
        using Slot = RowStats<Config::tile_n>;
        const BlockHeader header{column, work.first_slot + head * params.head_slots + block,
                                 !work.unmasked_blocks.contains(block),
                                 step + 1 == work.blocks.end && head + 1 == heads};
        state.wait_until_empty(shared.qk_pipeline);
        shared.tile_streamed.arrive_if(header.closes_tile && lane_index() == 0);
        loader.load(shared.streamed_qk[state.stage], params.streamed_qk, box, live_rows,
                    shared.qk_pipeline.full[state.stage], Config::kv_resident ? sizeof(Slot) : 0,
                    [&](Mbarrier& landed) {
                      shared.headers[state.stage] = header;
                      if constexpr (Config::kv_resident) {
                        bulk_load(shared_address(&shared.row_stats[state.stage]),
                                  reinterpret_cast<const Slot*>(params.row_stats) + header.slot, sizeof(Slot),
                                  landed);
                      }
                    });
      } else {
        state.wait_until_empty(shared.vdo_pipeline);
        loader.load(shared.streamed_vdo[state.stage], params.streamed_vdo, box, live_rows,
                    shared.vdo_pipeline.full[state.stage]);
      }
    }
  });
  if constexpr (IsQK) pdl_launch_dependents();
}

}  // namespace kiln
