// The persistent Hopper product. Each block walks over tiles; its loader runs ahead into the next tile while
// the math warpgroups store the last.
//
// The warpgroups either share each tile by rows, or (ping-pong) take whole tiles in turn, so that the
// epilogue of one runs under the main loop of the other.
#pragma once

#include "gemm/fragment_writer.cuh"
#include "gemm/hopper_mainloop.cuh"

namespace kiln {

template <class Config>
struct HopperGemm {
  using Params = typename Config::Params;
  using Place = ClusterPlace<Config>;
  static constexpr int math_warps = 4 * Config::groups;
  static constexpr int warp_staging = Config::warp_staging;

  struct Shared {
    Stage<Config> stages[Config::stages];
    u8 staging[greater(math_warps * warp_staging, 8)];
    Ring<Config::stages> ring;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const typename Place::Schedule schedule(Config::extents(params), params.band);
    const int steps = divide_up<unsigned>(params.k, Config::tile_k);
    start_ring<Config>(params, shared.ring);

    const int warp = warp_index();
    if (warp >= math_warps) {
      if constexpr (Config::shift_registers) shrink_registers<40>();
      if (warp == math_warps && elect_one()) load_tiles(params, shared, schedule, steps);
    } else {
      if constexpr (Config::shift_registers) grow_registers<232>();
      multiply_tiles(params, shared, schedule, steps, warp);
    }
  }

  static void load_tiles(const Params& params, Shared& shared, const typename Place::Schedule& schedule,
                         int steps) {
    StageLoader<Config> loader(params, shared.stages, shared.ring);
    loader.load_first(Place::own_tile(schedule, Place::index()), 0, steps);
    for (unsigned tile = Place::index() + Place::count(); tile < schedule.count(); tile += Place::count()) {
      loader.load(Place::own_tile(schedule, tile), 0, steps);
    }
    admit_next_kernel();
    loader.drain();
  }

  static void multiply_tiles(const Params& params, Shared& shared, const typename Place::Schedule& schedule,
                             int steps, int warp) {
    const int group = warp / 4;
    const int first_row = Config::pingpong ? 0 : group * Config::group_rows;
    StageMultiplier<Config> multiplier(shared.stages, shared.ring, first_row);
    FragmentWriter<Config> writer(params, shared.staging + warp * warp_staging);

    unsigned tile = Place::index();
    if (Config::pingpong && group == 1) {
      pass_turn(group);
      multiplier.skip(steps);
      tile += Place::count();
    }
    wait_for_previous_kernel();
    for (; tile < schedule.count(); tile += (Config::pingpong ? 2 : 1) * Place::count()) {
      const auto origin = Place::own_tile(schedule, tile).moved(first_row, 0);
      prefetch_inputs<typename Config::Epilogue, Config::group_rows, Config::B::span, warpgroup_threads>(
          params, origin, threadIdx.x % warpgroup_threads);

      typename StageMultiplier<Config>::Accumulators sum;
      if constexpr (Config::pingpong) wait_for_turn(group);
      multiplier.multiply(sum, steps);
      if constexpr (Config::pingpong) pass_turn(group);
      multiplier.finish(sum);
      if constexpr (Config::pingpong) multiplier.skip(steps);
#pragma unroll
      for (int slab = 0; slab < multiplier.slabs; ++slab) {
        writer.write(sum[slab], origin.moved(64 * slab + warp % 4 * 16, 0));
      }
    }
    writer.finish();
  }

  // A barrier's parity cannot tell one lap from the next but one, so a warpgroup may not look at the ring
  // until the other has taken all the stages before its own.
  static void wait_for_turn(int group) { barrier_sync(1 + group, 2 * warpgroup_threads); }
  static void pass_turn(int group) { barrier_arrive(2 - group, 2 * warpgroup_threads); }
};

}  // namespace kiln
