// The persistent Hopper product. Each block walks over tiles; its loader runs ahead into the next tile while
// the math warpgroups store the last.
//
// The warpgroups either share each tile by rows, or (ping-pong) take whole tiles in turn, so that the
// epilogue of one runs under the main loop of the other.
#pragma once

#include "gemm/fragment_writer.cuh"
#include "gemm/hopper_loaders.cuh"
#include "gemm/hopper_mainloop.cuh"

namespace kiln {

template <class Config>
struct HopperGemm {
  using Params = typename Config::Params;
  using Place = ClusterPlace<Config>;
  static constexpr bool is_grouped = Config::group_form != GroupForm::none;
  static constexpr int math_warps = 4 * Config::groups;
  static constexpr int warp_staging = Config::warp_staging;

  struct Shared {
    Stage<Config> stages[Config::stages];
    u8 staging[greater(math_warps * warp_staging, 8)];
    ProductRing<Config> ring;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    start_ring<Config>(params, shared.ring);

    const int warp = warp_index();
    if (warp >= math_warps) {
      if constexpr (Config::shift_registers) shrink_registers<40>();
      if (warp == math_warps && elect_one()) load_tiles(params, shared);
      if constexpr (Config::block_scales) {
        if (warp == math_warps + 1) load_scales(params, shared);
      }
    } else {
      if constexpr (Config::shift_registers) grow_registers<232>();
      multiply_tiles(params, shared, warp);
    }
  }

  static void load_tiles(const Params& params, Shared& shared) {
    StageLoader<Config> loader(params, shared.stages, shared.ring);
    auto schedule = Place::schedule(params);
    unsigned tile = Place::index();
    if constexpr (is_grouped) {
      wait_for_previous_kernel();
    } else {
      const auto origin = Place::own_tile(params, schedule, tile);
      loader.load_first(origin, 0, steps_of<Config>(origin.bounds));
      tile += Place::count();
    }
    load_from(params, tile, schedule, loader);
    admit_next_kernel();
    loader.drain();
  }

  static void load_scales(const Params& params, Shared& shared) {
    ScaleLoader<Config> loader(params, shared.ring);
    auto schedule = Place::schedule(params);
    wait_for_previous_kernel();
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

  static void multiply_tiles(const Params& params, Shared& shared, int warp) {
    const int group = warp / 4;
    const int first_row = Config::pingpong ? 0 : group * Config::group_rows;
    StageMultiplier<Config> multiplier(shared.stages, shared.ring, first_row);
    FragmentWriter<Config> writer(params, shared.staging + warp * warp_staging);
    auto schedule = Place::schedule(params);

    bool is_own = !Config::pingpong || group == 0;
    if (!is_own) pass_turn(group);
    wait_for_previous_kernel();
    for (unsigned tile = Place::index(); same_in_warp(schedule.reaches(tile)); tile += Place::count()) {
      const auto origin = Place::own_tile(params, schedule, tile).moved(first_row, 0);
      if (is_own) {
        compute_tile(params, origin, warp, multiplier, writer);
      } else {
        multiplier.skip(same_in_warp(steps_of<Config>(origin.bounds)));
      }
      if constexpr (Config::pingpong) is_own = !is_own;
    }
    writer.finish();
  }

  static void compute_tile(const Params& params, const Position<Config::batch_axes>& origin, int warp,
                           StageMultiplier<Config>& multiplier, FragmentWriter<Config>& writer) {
    prefetch_inputs<typename Config::Epilogue, Config::group_rows, Config::B::span, warpgroup_threads>(
        params, origin, threadIdx.x % warpgroup_threads);
    const Bounds& bounds = origin.bounds;
    const int steps = same_in_warp(steps_of<Config>(bounds));
    typename StageMultiplier<Config>::Accumulators sum;

    if constexpr (Config::pingpong) wait_for_turn(warp / 4);
    if (!is_grouped || same_in_warp(origin.row < bounds.live_end)) {
      multiplier.multiply(sum, steps,
                          same_in_warp(bounds.depth_end - bounds.depth_begin) - (steps - 1) * Config::tile_k);
      if constexpr (Config::pingpong) pass_turn(warp / 4);
      multiplier.finish(sum);
    } else {
      multiplier.discard(sum, steps);
      if constexpr (Config::pingpong) pass_turn(warp / 4);
    }
#pragma unroll
    for (int slab = 0; slab < multiplier.slabs; ++slab) {
      writer.write(sum[slab], origin.moved(64 * slab + warp % 4 * 16, 0));
    }
  }

  // The compiler cannot know this of what comes from the offsets, and would serialise wgmma.
  static int same_in_warp(int value) { return is_grouped ? uniform(value) : value; }

  // A barrier's parity cannot tell one lap from the next but one, so a warpgroup may not look at the ring
  // until the other has taken all the stages before its own.
  static void wait_for_turn(int group) { barrier_sync(1 + group, 2 * warpgroup_threads); }
  static void pass_turn(int group) { barrier_arrive(2 - group, 2 * warpgroup_threads); }
};

}  // namespace kiln
