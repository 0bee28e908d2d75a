// The producer warps of Hopper's attention kernel. Each has one job, so none stalls another.
#pragma once

#include "attention/sm90/forward_shared.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace kiln {

// One head of a pool of pages. Strides count elements.
template <class Element, int HeadSize>
struct PagePool {
  const Element* head;
  i64 page_stride;
  i64 token_stride;
  unsigned pages;
};

// For pages so small that TMA would spend its time starting copies. Used by a whole warp, and returns once
// the tile is filled. Lane i of `pages[run]` has the page of row 32 * run + i. A page outside the pool gives
// zeros, as do the columns past the head.
template <int PageSize, int Unroll, class Tile, class Element, int HeadSize, int Runs>
void gather_rows(Tile& tile, const PagePool<Element, HeadSize>& pool, int first_key, int (&pages)[Runs]) {
  // Eight lanes take 16 bytes each of one row of a box.
  const int lane = fresh_lane_index();
  const int column = lane % 8 * (16 / sizeof(Element));
#pragma unroll Unroll
  for (int first_row = 0; first_row < Tile::rows; first_row += 4) {
    const int row = first_row + lane / 8;
    const unsigned page = __shfl_sync(full_mask, pages[0], row % 32);
    const bool is_live = page < pool.pages;
    const unsigned slot = static_cast<unsigned>(first_key + row) % PageSize;
    const Element* source = pool.head + (is_live ? page * pool.page_stride + slot * pool.token_stride : 0);
#pragma unroll
    for (int box = 0; box < Tile::boxes; ++box) {
      const int at = box * Tile::box_columns + column;
      const bool is_in_head = (box + 1) * Tile::box_columns <= HeadSize || at < HeadSize;
      cp_async_or_zero(tile.address(row, column) + box * Tile::box_bytes, source + (is_in_head ? at : 0),
                       is_live && is_in_head);
    }
    // Registers cannot be indexed, so the runs move up instead.
#pragma unroll
    for (int run = 1; run < Runs; ++run) pages[run - 1] = first_row % 32 == 28 ? pages[run] : pages[run - 1];
  }
  cp_async_wait_all();
  fence_proxy_async();
}

// Schedules this block's tiles, queues them for the other warps, and loads their Q.
template <class Config>
void schedule_and_load_q(const typename Config::Params& params, AttentionShared<Config>& shared) {
  using Shared = AttentionShared<Config>;
  using Tile = typename Shared::QTile;
  const TileScheduler<Config> scheduler(params);
  WorkWriter<Shared> queue(shared);
  PipelineState<Config::q_stages> state;
  int phase = 0;

  for (unsigned index = blockIdx.x; index < scheduler.order().count();) {
    const Work work = scheduler[index];
    if (!work.queries.empty()) {
      queue.push(work);
      Box<4> box{0, work.query_base + work.queries.first, work.head,
                 Config::packed_queries ? 0 : work.sequence};
      const auto each_box = [&](auto visit) {
        constexpr int q_boxes = Shared::KTile::boxes;
        for (int i = 0; i < q_boxes; ++i) visit(i, params.q, box.moved(i * Tile::box_columns));
        if constexpr (Config::has_qv) {
          for (int i = q_boxes; i < Tile::boxes; ++i)
            visit(i, params.qv, box.moved((i - q_boxes) * Tile::box_columns));
        }
      };
      // With one stage, the load can start only just before it is needed, so it should come from L2.
      if (Config::q_stages == 1 && index != blockIdx.x && elect_one()) {
        each_box([](int, const TensorMap& map, const Box<4>& place) { tma_prefetch(map, place); });
      }
      state.wait_until_empty(shared.q_pipeline);
      if (elect_one()) {
        Mbarrier& landed = shared.q_pipeline.full[state.stage];
        landed.arrive_expect_tx(Tile::boxes * Config::tile_queries * Config::pack * 128);
        each_box([&](int i, const TensorMap& map, const Box<4>& place) {
          tma_load<Reuse::once>(shared.q[state.stage].box_address(i), map, place, landed);
        });
      }
      state.advance();
      if constexpr (Config::dynamic_schedule) {
        shared.tile_ending.wait(phase);
        phase ^= 1;
      }
    }
    if constexpr (Config::dynamic_schedule) {
      index = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(params.tile_counter, 1) : 0);
    } else {
      index += gridDim.x;
    }
  }
  queue.push(Work{});
}

// Loads the blocks of K or of V: with TMA, in pieces of Config::piece_rows keys that lie within one page, or
// by gathering their rows.
template <class Config, class Tile, bool IsV>
class BlockLoader {
 public:
  using Params = typename Config::Params;

  BlockLoader(const Params& params, AttentionShared<Config>& shared, Tile* tiles)
      : params_(params), shared_(shared), tiles_(tiles) {}

  void load(const Work& work, int block) {
    Pipeline<Config::stages>& pipeline = IsV ? shared_.v_pipeline : shared_.k_pipeline;
    if constexpr (Config::gathers) {
      gather(work, block * Config::tile_n, pipeline);
    } else {
      copy_with_tma(work, block * Config::tile_n, pipeline);
    }
    state_.advance();
  }

 private:
  void gather(const Work& work, int first_key, Pipeline<Config::stages>& pipeline) {
    int pages[divide_up(Config::tile_n, 32)];
#pragma unroll
    for (int run = 0; run < divide_up(Config::tile_n, 32); ++run)
      pages[run] = page_of(work, first_key + 32 * run + lane_index());
    // A lone consumer warpgroup leaves registers for several rows' addresses at once.
    constexpr int unroll = Config::warpgroups == 1 ? 4 : 1;
    state_.wait_until_empty(pipeline);
    if constexpr (IsV) {
      gather_rows<Config::page_size, unroll>(tiles_[state_.stage], Config::v_pool(params_, head_of(work)),
                                             paged_place<Config>(work, first_key), pages);
    } else {
      gather_rows<Config::page_size, unroll>(tiles_[state_.stage], Config::k_pool(params_, head_of(work)),
                                             paged_place<Config>(work, first_key), pages);
    }
    state_.publish_as_warp(pipeline);
  }

  void copy_with_tma(const Work& work, int first_key, Pipeline<Config::stages>& pipeline) {
    const int live_rows = work.mask.keys - first_key;
    const int first_page = page_of(work, first_key + lane_index() * Config::piece_rows);
    // Rows past the sequence may hold anything. Their S is masked, but P = 0 does not cancel a NaN in V.
    const bool is_ragged = live_rows == 0 || (IsV && Config::stale_values && live_rows < Config::tile_n);

    state_.wait_until_empty(pipeline);
    if (live_rows > 0)
      copy_block(work, first_key, first_page, is_ragged ? shared_.ragged_v : pipeline.full[state_.stage]);
    if (is_ragged) {
      if (live_rows > 0) {
        shared_.ragged_v.wait(ragged_phase_);
        ragged_phase_ ^= 1;
      }
      if constexpr (IsV) tiles_[state_.stage].clear_rows_from(live_rows);
      state_.publish_as_warp(pipeline);
    }
  }

  int head_of(const Work& work) const {
    return static_cast<unsigned>(work.head) / params_.heads_per_key_head;
  }

  int page_of(const Work& work, int key) const {
    if constexpr (Config::page_size > 0) {
      if (needs_page_of<Config>(work, key))
        return params_.page_table[work.sequence * params_.page_table_stride +
                                  paged_place<Config>(work, key) / Config::page_size];
    }
    return -1;
  }

  // With pages, each lane copies one piece. Page -1 lies outside the tensor, and gives zeros.
  void copy_block(const Work& work, int first_key, int page, Mbarrier& landed) const {
    if (elect_one()) landed.arrive_expect_tx(sizeof(Tile));
    if constexpr (Config::page_size == 0) {
      if (elect_one())
        copy(0, {0, work.key_base + first_key, head_of(work), Config::packed_keys ? 0 : work.sequence},
             landed);
    } else {
      __syncwarp();
      static_assert(Config::tile_n <= 32 * Config::piece_rows);
      const int row = lane_index() * Config::piece_rows;
      if (row < Config::tile_n)
        copy(row, {0, (first_key + row) % Config::page_size, head_of(work), page}, landed);
      __syncwarp();
    }
  }

  void copy(int row, const Box<4>& box, Mbarrier& landed) const {
#pragma unroll
    for (int i = 0; i < Tile::boxes; ++i) {
      tma_load<Config::keys_read_once ? Reuse::once : Reuse::normal>(
          tiles_[state_.stage].box_address(i, row), IsV ? params_.v : params_.k,
          box.moved(i * Tile::box_columns), landed);
    }
  }

  const Params& params_;
  AttentionShared<Config>& shared_;
  Tile* tiles_;
  PipelineState<Config::stages> state_;
  int ragged_phase_ = 0;
};

template <class Config, bool LoadsK, bool LoadsV>
void load_blocks(const typename Config::Params& params, AttentionShared<Config>& shared) {
  using Shared = AttentionShared<Config>;
  BlockLoader<Config, typename Shared::KTile, false> keys(params, shared, shared.k);
  BlockLoader<Config, typename Shared::VTile, true> values(params, shared, shared.v);
  WorkReader<Shared>(shared).for_each_block([&](const Work& work, int block) {
    if constexpr (LoadsK) keys.load(work, block);
    // This leaves the scheduler time to load the next Q. Taking a tile any sooner would unbalance the blocks.
    if constexpr (LoadsK && Config::dynamic_schedule)
      shared.tile_ending.arrive_if(block == max(work.blocks.end - 4, work.blocks.first) && lane_index() == 0);
    if constexpr (LoadsV) values.load(work, block);
  });
  if constexpr (LoadsV) pdl_launch_dependents();
}

// Widens FP8 V to f16. A warp takes 16 keys by 32 columns at a time, and the two warps alternate
// columns. Neighbouring lanes take neighbouring keys, which the swizzle puts on different banks.
template <class Config>
void widen_v(AttentionShared<Config>& shared, int half) {
  __builtin_assume(half == 0 || half == 1);
  constexpr int runs = Config::tile_n / 16;
  constexpr int pieces = runs * divide_up(Config::value_size, 64);
  // As many loads are in flight as the registers allow.
  constexpr int batch = (Config::producer_registers - 24) / 4;
  PipelineState<Config::stages> state;

  WorkReader<AttentionShared<Config>>(shared).for_each_block([&](const Work&, int) {
    state.wait_until_full(shared.v_pipeline);
    state.wait_until_empty(shared.wide_v_pipeline);
    const int lane = fresh_lane_index();
    // The swizzle repeats within a run, so runs lie a fixed distance apart.
    const auto address = [&](const auto& tile, int piece, int offset) {
      return tile.address(lane % 16, piece / runs * 64 + half * 32 + lane / 16 * 16 + offset) +
             piece % runs * 16 * 128;
    };
#pragma unroll
    for (int first = 0; first < pieces; first += batch) {
      u32 narrow[batch][4];
#pragma unroll
      for (int i = 0; i < lesser(batch, pieces - first); ++i)
        load_shared(address(shared.v[state.stage], first + i, 0), narrow[i]);
#pragma unroll
      for (int i = 0; i < 2 * lesser(batch, pieces - first); ++i) {
        u32 wide[4];
        widen_e4m3(narrow[i / 2][i % 2 * 2], wide[0], wide[1]);
        widen_e4m3(narrow[i / 2][i % 2 * 2 + 1], wide[2], wide[3]);
        store_shared(address(shared.wide_v[state.stage], first + i / 2, i % 2 * 8), wide);
      }
    }
    fence_proxy_async();
    state.publish_as_warp(shared.wide_v_pipeline);
    state.release_as_warp(shared.v_pipeline);
    state.advance();
  });
}

// The job of each of AttentionShared::producer_warps.
template <class Config>
void produce(const typename Config::Params& params, AttentionShared<Config>& shared, int producer) {
  if (producer == 0) {
    schedule_and_load_q<Config>(params, shared);
  } else if (producer == 1) {
    load_blocks<Config, true, Config::widens_v>(params, shared);
  } else if constexpr (Config::widens_v) {
    widen_v<Config>(shared, producer - 2);
  } else if (producer == 2) {
    load_blocks<Config, false, true>(params, shared);
  }
}

}  // namespace kiln
