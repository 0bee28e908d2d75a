// The persistent, warp-specialised Hopper GEMM. Each block walks over tiles; its producer runs ahead into the
// next tile while the consumer warpgroups store the last.
//
// The consumers either share each tile by rows (cooperative), or (ping-pong) take whole tiles in turn, so
// that the epilogue of one runs under the main loop of the other.
//
// Config has the members that gemm/sm90/stage.cuh lists, and for example:
//
//   static constexpr bool pingpong = false;
//   static constexpr bool setmaxnreg = true;     // the producer's warpgroup gives its registers away
//   static constexpr int subtile_n = 64;         // columns that the epilogue computes and stores at a time
//   static constexpr int deferred_stores = 4;    // subtiles that are stored under the next main loop
//   static constexpr int store_buffers = 2, buffer_bytes = 2048, warp_staging = 4096;  // of each warp
#pragma once

#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/producer.cuh"
#include "gemm/sm90/store_epilogue.cuh"
#include "tile/pingpong.cuh"

namespace kiln {

template <class Config, class Loop = Mainloop<Config>>
struct HopperGemm {
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  using Place = ClusterPlace<Config>;
  // The mbarrier phase is one bit, so a consumer two phases ahead would pass a stale barrier. In ping-pong,
  // each therefore waits until the other has taken all the stages before its own.
  using ConsumerOrder = PingPongBarrier<Config::pingpong ? 2 : 1>;
  static constexpr bool is_grouped = Config::group_form != GroupForm::none;
  static constexpr int consumer_warps = 4 * Config::consumers;
  // At the power limit, a GEMM's time follows its energy, so a consumer multiplies no rows in vain. Warps
  // that quantise may wait for each other, and other main loops have no registers to spare.
  static constexpr bool skips_tiles =
      !is_grouped && Config::Epilogue::quantized == 0 && is_same<Loop, Mainloop<Config>>;
  static constexpr int no_results = -1;  // as a row
  static constexpr int warp_staging = Config::warp_staging;

  struct Shared {
    Stage<Config> stages[Config::stages];
    u8 staging[greater(consumer_warps * warp_staging, 8)];
    typename Loop::StagePipeline pipeline;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    init_pipeline<Config>(params, shared.pipeline);

    const int warp = warp_index();
    if (warp >= consumer_warps) {
      if constexpr (Config::setmaxnreg) setmaxnreg_dec<Config::consumers == 3 ? 32 : 40>();
      if (warp == consumer_warps && elect_one()) load_tiles(params, shared);
      if constexpr (Config::block_scales) {
        // With a range of one warp, ptxas would not see that its values are uniform, and would spill.
        constexpr int last = consumer_warps + Loop::StagePipeline::scale_warps;
        if (last == consumer_warps + 1 ? warp == last : warp > consumer_warps && warp <= last)
          load_all_scales<Config, Place>(params, typename Loop::ScaleLoader(params, shared.pipeline));
      }
    } else {
      if constexpr (Config::setmaxnreg) setmaxnreg_inc<Config::consumers == 3 ? 160 : 232>();
      multiply_tiles(params, shared, warp);
    }
  }

  static void load_tiles(const Params& params, Shared& shared) {
    Producer<Config> producer(params, shared.stages, shared.pipeline);
    load_all_tiles<Config, Place>(params, producer);
    producer.finish();
  }

  // Finds a warpgroup's part of the block's next tile, early enough to hide the scheduler's divisions and
  // loads under the last wgmma.
  struct TilePrefetch {
    void advance() {
      has_next = same_in_warp(schedule.reaches(tile));
      if (has_next) next = Place::own_tile(params, schedule, tile).moved(first_row, 0);
      if (skips_tiles && !Place::has_own_results(params, schedule, tile, first_row)) next.row = no_results;
      tile += Place::count();
    }

    const Params& params;
    decltype(Place::schedule(params)) schedule;
    int first_row;
    unsigned tile = Place::index();
    bool has_next;
    Origin next;
  };

  static void multiply_tiles(const Params& params, Shared& shared, int warp) {
    const int consumer = warp / 4;
    const int first_row = Config::pingpong ? 0 : consumer * Config::consumer_rows;
    Loop mainloop(shared.stages, shared.pipeline, first_row);
    StoreEpilogue<Config> writer(params, shared.staging + warp * warp_staging);

    bool is_own = !Config::pingpong || consumer == 0;
    ConsumerOrder(consumer).begin();
    pdl_wait();
    TilePrefetch next_tile{params, Place::schedule(params), first_row};
    for (next_tile.advance(); next_tile.has_next;) {
      const Origin origin = next_tile.next;
      if (is_own && skips_tiles && origin.row == no_results) {
        pass_over(steps_of<Config>(origin.bounds), warp, mainloop, writer);
        next_tile.advance();
      } else if (is_own) {
        compute_tile(params, origin, warp, next_tile, mainloop, writer);
      } else {
        mainloop.skip(same_in_warp(steps_of<Config>(origin.bounds)));
        next_tile.advance();
      }
      if constexpr (Config::pingpong) is_own = !is_own;
    }
    writer.finish();
  }

  static void pass_over(int steps, int warp, Loop& mainloop, StoreEpilogue<Config>& writer) {
    writer.store_all_deferred();
    const ConsumerOrder order(warp / 4);
    order.wait();
    // A warp that releases no stage could miss a phase while it waits for one.
    const bool releases = warp % 4 * 32 % Loop::StagePipeline::reader_threads == 0;
    releases ? mainloop.discard(steps) : mainloop.skip(steps);
    barrier_sync(NamedBarrier::tile_passed_over + warp / 4, warpgroup_threads);
    order.pass();
  }

  static void compute_tile(const Params& params, const Origin& origin, int warp, TilePrefetch& next_tile,
                           Loop& mainloop, StoreEpilogue<Config>& writer) {
    prefetch_inputs<typename Config::Epilogue, Config::consumer_rows, Config::B::span, warpgroup_threads>(
        params, origin, threadIdx.x % warpgroup_threads);
    const Bounds& bounds = origin.bounds;
    const int steps = same_in_warp(steps_of<Config>(bounds));
    typename Loop::Accumulators sum = {};

    const ConsumerOrder order(warp / 4);
    order.wait();
    // Along a packed K, a tile's warpgroups meet at a barrier, so all of them multiply or none.
    const int first_row = Config::group_form == GroupForm::packed_k ? 0 : origin.row;
    if (!is_grouped || same_in_warp(first_row < bounds.live_end)) {
      const int last_k = same_in_warp(bounds.k_end - bounds.k_begin) - (steps - 1) * Config::tile_k;
      mainloop.multiply(sum, steps, last_k, [&](int step) {
        // A wide store in every step would have to wait for its buffer.
        if (Config::subtile_n < 64 || step % 2 == 0) writer.store_deferred();
      });
      order.pass();
      next_tile.advance();
      mainloop.finish(sum);
    } else {
      mainloop.discard(steps);
      clear(sum);
      order.pass();
      next_tile.advance();
    }
    writer.write(sum, origin.moved(warp % 4 * 16, 0), next_tile.has_next);
  }

  // ptxas cannot tell that values loaded from the group offsets are warp-uniform, and would serialise wgmma.
  static int same_in_warp(int value) { return is_grouped ? uniform(value) : value; }
};

}  // namespace kiln
