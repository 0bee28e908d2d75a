// The three warps that feed Hopper's kernel for attention's backward pass.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace kiln {

// Rows past a packed sequence may hold anything, and a probability of 0 does not cancel a NaN. So if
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
      ragged_.wait(lap_);
      lap_ ^= 1;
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
  int lap_ = 0;
};

template <class Config>
auto* scoring_gradient(const typename Config::Params& params, const RowIndex& at) {
  if constexpr (Config::holds_keys) {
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
    if constexpr (Config::sums_scoring) clear(scoring_gradient<Config>(params, at), Config::head_size);
    if constexpr (Config::sums_dv) clear(Config::dv(params, at), Config::value_size);
  }
  __syncwarp();
}

// Claims this block's tiles, queues them for the other warps, and loads their rows.
template <class Config>
void find_backward_work(const typename Config::Params& params, BackwardShared<Config>& shared) {
  using Shared = BackwardShared<Config>;
  const BackwardWorkFinder<Config, Config::holds_keys, Shared::rows, Config::tile_n> finder(params);
  WorkWriter<Shared> queue(shared);
  // A held row reaches another row's result only through dQ.
  TileLoader<Config::packed && Config::adds_dq, Reuse::once> loader(shared.ragged[0]);
  PipelineState<Config::held_stages> stage;
  int phase = 0;

  for (unsigned index = blockIdx.x; index < finder.order().count();
       index = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(params.claimed, 1) : 0)) {
    BackwardWork work = finder[index];
    if (work.rows.empty()) continue;
    if (work.blocks.empty()) {
      clear_gradients<Config>(params, work);
      continue;
    }
    const int live_rows = work.rows.end - work.rows.first;
    if (Config::adds_dq && live_rows < Shared::rows) work.clear_blocks = {0, 0};
    queue.push(work);

    const auto at = row_index<Config>(work, work.rows.first);
    const Box<4> box{0, at.token, at.head, at.batch};
    // With one stage, the loads can start only just before they are needed, so they should come from L2.
    if (Config::held_stages == 1 && index != blockIdx.x && elect_one()) {
      for (int i = 0; i < Shared::HeldScoring::boxes; ++i)
        tma_prefetch(params.held_scoring, box.moved(i * 64));
      if constexpr (Config::sums_scoring) {
        for (int i = 0; i < Shared::HeldValued::boxes; ++i)
          tma_prefetch(params.held_valued, box.moved(i * 64));
      }
    }
    stage.wait_until_empty(shared.held_ring);
    Mbarrier& full = shared.held_ring.full[stage.stage];
    loader.load(shared.held_scoring[stage.stage], params.held_scoring, box, live_rows, full);
    if constexpr (Config::sums_scoring)
      loader.load(shared.held_valued[stage.stage], params.held_valued, box, live_rows, full);
    stage.advance();

    // Claiming the next tile any sooner would unbalance the blocks.
    shared.tile_streamed.wait(phase);
    phase ^= 1;
  }
  queue.push(BackwardWork{});
}

// Streams one of the two operands. The scoring one brings the block's header and statistics with it.
template <class Config, bool IsScoring>
void stream_columns(const typename Config::Params& params, BackwardShared<Config>& shared) {
  TileLoader<Config::packed, Reuse::normal> loader(shared.ragged[IsScoring ? 1 : 2]);
  PipelineState<IsScoring ? Config::scoring_stages : Config::valued_stages> stage;

  WorkReader<BackwardShared<Config>>(shared).for_each_block([&](const BackwardWork& work, int step) {
    // Under a causal mask all tiles see the last queries and the first keys. Starting there, they keep step,
    // and share their columns in L2.
    const int block = Config::holds_keys ? work.blocks.first + work.blocks.end - 1 - step : step;
    const int column = block * Config::tile_n;
    const int live_rows = work.mask.keys - column;
    const int heads = Config::holds_keys ? params.tile_heads : 1;
#pragma unroll 1
    for (int head = 0; head < heads; ++head, stage.advance()) {
      const Box<4> box{0, work.column_base + column, Config::holds_keys ? work.head + head : work.key_head,
                       work.batch};
      if constexpr (IsScoring) {
        using Slot = Statistics<Config::tile_n>;
        const BlockHeader header{column, work.first_slot + head * params.head_slots + block,
                                 !work.clear_blocks.contains(block),
                                 step + 1 == work.blocks.end && head + 1 == heads};
        stage.wait_until_empty(shared.scoring_ring);
        shared.tile_streamed.arrive_if(header.closes_tile && lane_index() == 0);
        loader.load(shared.scoring[stage.stage], params.scoring, box, live_rows,
                    shared.scoring_ring.full[stage.stage], Config::holds_keys ? sizeof(Slot) : 0,
                    [&](Mbarrier& landed) {
                      shared.headers[stage.stage] = header;
                      if constexpr (Config::holds_keys) {
                        bulk_load(shared_address(&shared.statistics[stage.stage]),
                                  reinterpret_cast<const Slot*>(params.statistics) + header.slot,
                                  sizeof(Slot), landed);
                      }
                    });
      } else {
        stage.wait_until_empty(shared.valued_ring);
        loader.load(shared.valued[stage.stage], params.valued, box, live_rows,
                    shared.valued_ring.full[stage.stage]);
      }
    }
  });
  if constexpr (IsScoring) pdl_launch_dependents();
}

}  // namespace kiln
