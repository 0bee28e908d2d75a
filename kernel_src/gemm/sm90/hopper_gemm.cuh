// The persistent Hopper product. Each block walks over tiles; its loader runs ahead into the next tile while
// the math warpgroups store the last.
//
// The warpgroups either share each tile by rows, or (ping-pong) take whole tiles in turn, so that the
// epilogue of one runs under the main loop of the other.
#pragma once

#include "gemm/sm90/fragment_writer.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/producer.cuh"
#include "tile/pingpong.cuh"

namespace kiln {

template <class Config>
struct HopperGemm {
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  using Place = ClusterPlace<Config>;
  // A barrier's parity cannot tell one lap from the next but one, so in ping-pong a warpgroup may not look at
  // the ring until the other has taken all the stages before its own.
  using RingTurns = PingPongBarrier<Config::pingpong ? 2 : 1>;
  static constexpr bool is_grouped = Config::group_form != GroupForm::none;
  static constexpr int math_warps = 4 * Config::groups;
  static constexpr int warp_staging = Config::warp_staging;

  struct Shared {
    Stage<Config> stages[Config::stages];
    u8 staging[greater(math_warps * warp_staging, 8)];
    GemmPipeline<Config> ring;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    start_ring<Config>(params, shared.ring);

    const int warp = warp_index();
    if (warp >= math_warps) {
      if constexpr (Config::shift_registers) setmaxnreg_dec<40>();
      if (warp == math_warps && elect_one()) load_tiles(params, shared);
      if constexpr (Config::block_scales) {
        if (warp == math_warps + 1) load_scales(params, shared);
      }
    } else {
      if constexpr (Config::shift_registers) setmaxnreg_inc<232>();
      multiply_tiles(params, shared, warp);
    }
  }

  static void load_tiles(const Params& params, Shared& shared) {
    StageLoader<Config> loader(params, shared.stages, shared.ring);
    auto schedule = Place::schedule(params);
    unsigned tile = Place::index();
    if constexpr (is_grouped) {
      pdl_wait();
    } else {
      const auto origin = Place::own_tile(params, schedule, tile);
      loader.load_first(origin, 0, steps_of<Config>(origin.bounds));
      tile += Place::count();
    }
    load_from(params, tile, schedule, loader);
    pdl_launch_dependents();
    loader.drain();
  }

  static void load_scales(const Params& params, Shared& shared) {
    ScaleLoader<Config> loader(params, shared.ring);
    auto schedule = Place::schedule(params);
    pdl_wait();
    load_from(params, Place::index(), schedule, loader);
    loader.drain();
  }

  template <class Schedule, class Loader>
  static void load_from(const Params& params, unsigned tile, Schedule& schedule, Loader& loader) {
    for (; schedule.reaches(tile); tile += Place::count()) {
      const auto origin = Place::own_tile(params, schedule, tile);
      loader.load(origin, 0, steps_of<Config>(origin.bounds));
    }
  }

  // Finds a warpgroup's part of the block's next tile. Its divisions and offsets take long enough to be worth
  // hiding under a product.
  struct Lookout {
    void look() {
      has_next = same_in_warp(schedule.reaches(tile));
      if (has_next) next = Place::own_tile(params, schedule, tile).moved(first_row, 0);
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
    const int group = warp / 4;
    const int first_row = Config::pingpong ? 0 : group * Config::group_rows;
    StageMultiplier<Config> multiplier(shared.stages, shared.ring, first_row);
    FragmentWriter<Config> writer(params, shared.staging + warp * warp_staging);

    bool is_own = !Config::pingpong || group == 0;
    RingTurns(group).begin();
    pdl_wait();
    Lookout lookout{params, Place::schedule(params), first_row};
    for (lookout.look(); lookout.has_next;) {
      const Origin origin = lookout.next;
      if (is_own) {
        compute_tile(params, origin, warp, lookout, multiplier, writer);
      } else {
        multiplier.skip(same_in_warp(steps_of<Config>(origin.bounds)));
        lookout.look();
      }
      if constexpr (Config::pingpong) is_own = !is_own;
    }
    writer.finish();
  }

  static void compute_tile(const Params& params, const Origin& origin, int warp, Lookout& lookout,
                           StageMultiplier<Config>& multiplier, FragmentWriter<Config>& writer) {
    prefetch_inputs<typename Config::Epilogue, Config::group_rows, Config::B::span, warpgroup_threads>(
        params, origin, threadIdx.x % warpgroup_threads);
    const Bounds& bounds = origin.bounds;
    const int steps = same_in_warp(steps_of<Config>(bounds));
    typename StageMultiplier<Config>::Accumulators sum;

    const RingTurns turns(warp / 4);
    turns.wait();
    if (!is_grouped || same_in_warp(origin.row < bounds.live_end)) {
      const int last_depth = same_in_warp(bounds.k_end - bounds.k_begin) - (steps - 1) * Config::tile_k;
      multiplier.multiply(sum, steps, last_depth, [&](int step) {
        // A wide store in every step would have to wait for its buffer.
        if (Config::chunk_columns < 64 || step % 2 == 0) writer.send_held();
      });
      turns.pass();
      lookout.look();
      multiplier.finish(sum);
    } else {
      multiplier.discard(sum, steps);
      turns.pass();
      lookout.look();
    }
    writer.write(sum, origin.moved(warp % 4 * 16, 0), lookout.has_next);
  }

  // The compiler cannot know this of what comes from the offsets, and would serialise wgmma.
  static int same_in_warp(int value) { return is_grouped ? uniform(value) : value; }
};

}  // namespace kiln
