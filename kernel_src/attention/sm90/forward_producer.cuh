// The warps that feed Hopper's attention kernel. Each has one job, so none holds up another.
#pragma once

#include "attention/sm90/forward_shared.cuh"
#include "attention/sm90/gather.cuh"
#include "ptx/tma.cuh"

namespace kiln {

// Finds this block's tiles, queues them for the other warps, and loads their queries.
template <class Config>
void find_work(const typename Config::Params& params, AttentionShared<Config>& shared) {
  using Shared = AttentionShared<Config>;
  using Tile = typename Shared::QueryTile;
  const WorkFinder<Config> finder(params);
  WorkWriter<Shared> queue(shared);
  PipelineState<Config::query_stages> stage;

  for (unsigned index = blockIdx.x; index < finder.order().count();) {
    const Work work = finder[index];
    if (!work.queries.empty()) {
      queue.push(work);
      Box<4> box{0, work.query_base + work.queries.first, work.head,
                 Config::packed_queries ? 0 : work.sequence};
      // With one stage, the load can start only just before it is needed, so it should come from L2.
      if (Config::query_stages == 1 && index != blockIdx.x && elect_one()) {
        for (int i = 0; i < Tile::boxes; ++i) tma_prefetch(params.q, box.moved(i * Tile::box_columns));
      }
      stage.wait_until_empty(shared.query_ring);
      if (elect_one()) {
        Mbarrier& landed = shared.query_ring.full[stage.stage];
        landed.arrive_expect_tx(Tile::boxes * Config::tile_queries * Config::pack * 128);
        for (int i = 0; i < Tile::boxes; ++i) {
          tma_load<Reuse::once>(shared.queries[stage.stage].box_address(i), params.q,
                                box.moved(i * Tile::box_columns), landed);
        }
      }
      stage.advance();
    }
    if constexpr (Config::claims_tiles) {
      // Claiming sooner than the next queries can load would only unbalance the blocks.
      if constexpr (Config::query_stages > 1) stage.wait_until_empty(shared.query_ring);
      index = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(params.claimed, 1) : 0);
    } else {
      index += gridDim.x;
    }
  }
  queue.push(Work{});
}

// Loads the blocks of K or of V: with TMA, in pieces of Config::piece_rows keys that lie within one page, or
// by gathering their rows.
template <class Config, class Tile, bool IsValues>
class BlockLoader {
 public:
  using Params = typename Config::Params;

  BlockLoader(const Params& params, AttentionShared<Config>& shared, Tile* tiles)
      : params_(params), shared_(shared), tiles_(tiles) {}

  void load(const Work& work, int block) {
    Pipeline<Config::stages>& ring = IsValues ? shared_.value_ring : shared_.key_ring;
    if constexpr (Config::gathers) {
      gather(work, block * Config::tile_n, ring);
    } else {
      copy_with_tma(work, block * Config::tile_n, ring);
    }
    cursor_.advance();
  }

 private:
  void gather(const Work& work, int first_key, Pipeline<Config::stages>& ring) {
    int pages[divide_up(Config::tile_n, 32)];
#pragma unroll
    for (int run = 0; run < divide_up(Config::tile_n, 32); ++run)
      pages[run] = page_of(work, first_key + 32 * run + lane_index());
    // A lone math warpgroup leaves registers for several rows' addresses at once.
    constexpr int unroll = Config::groups == 1 ? 4 : 1;
    cursor_.wait_until_empty(ring);
    if constexpr (IsValues) {
      gather_rows<Config::page_size, unroll>(tiles_[cursor_.stage], Config::v_pool(params_, head_of(work)),
                                             first_key, pages);
    } else {
      gather_rows<Config::page_size, unroll>(tiles_[cursor_.stage], Config::k_pool(params_, head_of(work)),
                                             first_key, pages);
    }
    cursor_.publish_as_warp(ring);
  }

  void copy_with_tma(const Work& work, int first_key, Pipeline<Config::stages>& ring) {
    const int live_rows = work.mask.keys - first_key;
    const int first_page = page_of(work, first_key + lane_index() * Config::piece_rows);
    // Rows past the sequence may hold anything. Their scores are masked, but a weight of 0 does not cancel a
    // NaN among the values.
    const bool is_ragged = live_rows == 0 || (IsValues && Config::stale_values && live_rows < Config::tile_n);

    cursor_.wait_until_empty(ring);
    if (live_rows > 0)
      copy_block(work, first_key, first_page, is_ragged ? shared_.ragged_values : ring.full[cursor_.stage]);
    if (is_ragged) {
      if (live_rows > 0) {
        shared_.ragged_values.wait(ragged_lap_);
        ragged_lap_ ^= 1;
      }
      if constexpr (IsValues) tiles_[cursor_.stage].clear_rows_from(live_rows);
      cursor_.publish_as_warp(ring);
    }
  }

  int head_of(const Work& work) const {
    return static_cast<unsigned>(work.head) / params_.heads_per_key_head;
  }

  // Entries past the sequence's end may be junk, and are not read.
  int page_of(const Work& work, int key) const {
    if constexpr (Config::page_size > 0) {
      if (key < work.mask.keys)
        return params_.page_table[work.sequence * params_.page_table_stride + key / Config::page_size];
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
          tiles_[cursor_.stage].box_address(i, row), IsValues ? params_.v : params_.k,
          box.moved(i * Tile::box_columns), landed);
    }
  }

  const Params& params_;
  AttentionShared<Config>& shared_;
  Tile* tiles_;
  PipelineState<Config::stages> cursor_;
  int ragged_lap_ = 0;
};

template <class Config, bool Keys, bool Values>
void load_blocks(const typename Config::Params& params, AttentionShared<Config>& shared) {
  using Shared = AttentionShared<Config>;
  BlockLoader<Config, typename Shared::KeyTile, false> keys(params, shared, shared.keys);
  BlockLoader<Config, typename Shared::ValueTile, true> values(params, shared, shared.values);
  WorkReader<Shared>(shared).for_each_block([&](const Work& work, int block) {
    if constexpr (Keys) keys.load(work, block);
    if constexpr (Values) values.load(work, block);
  });
  if constexpr (Values) pdl_launch_dependents();
}

// Widens FP8 values to f16. A warp takes 16 keys by 32 columns at a time, and the two warps alternate
// columns. Neighbouring lanes take neighbouring keys, which the swizzle puts on different banks.
template <class Config>
void widen_values(AttentionShared<Config>& shared, int half) {
  __builtin_assume(half == 0 || half == 1);
  constexpr int runs = Config::tile_n / 16;
  constexpr int pieces = runs * divide_up(Config::value_size, 64);
  // As many loads are in flight as the registers allow.
  constexpr int batch = (Config::helper_registers - 24) / 4;
  PipelineState<Config::stages> cursor;

  WorkReader<AttentionShared<Config>>(shared).for_each_block([&](const Work&, int) {
    cursor.wait_until_full(shared.value_ring);
    cursor.wait_until_empty(shared.wide_ring);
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
        load_shared(address(shared.values[cursor.stage], first + i, 0), narrow[i]);
#pragma unroll
      for (int i = 0; i < 2 * lesser(batch, pieces - first); ++i) {
        u32 wide[4];
        widen_e4m3(narrow[i / 2][i % 2 * 2], wide[0], wide[1]);
        widen_e4m3(narrow[i / 2][i % 2 * 2 + 1], wide[2], wide[3]);
        store_shared(address(shared.wide_values[cursor.stage], first + i / 2, i % 2 * 8), wide);
      }
    }
    fence_proxy_async();
    cursor.publish_as_warp(shared.wide_ring);
    cursor.release_as_warp(shared.value_ring);
    cursor.advance();
  });
}

}  // namespace kiln
