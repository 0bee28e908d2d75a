// The Hopper product for few rows or few tiles. Each block computes one tile over a part of the depth, and
// the blocks of a cluster add their parts in a fixed order through distributed shared memory.
//
// With Config::swapped the kernel computes the transposed product, so that the weights take wgmma's 64-row
// side and a tile can be as few as 8 tokens wide. The way through shared memory transposes it back.
#pragma once

#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/producer.cuh"
#include "tile/epilogue.cuh"

namespace kiln {

template <class Config>
struct HopperSplit {
  using Params = typename Config::Params;
  using Place = ClusterPlace<Config>;
  using Multiplier = StageMultiplier<Config>;
  using Origin = Position<Config::batch_axes>;
  static constexpr int math_threads = Config::groups * warpgroup_threads;

  // The tile as the output has it. The padding spreads a warp's accumulators over the banks.
  static constexpr int rows = Config::swapped ? Config::tile_n : Config::tile_m;
  static constexpr int columns = Config::swapped ? Config::tile_m : Config::tile_n;
  static constexpr int twins = Config::Epilogue::gemms;
  static constexpr int span = columns / twins;
  static constexpr int pitch = columns + (Config::swapped ? 4 : 8);

  struct Shared {
    union {
      Stage<Config> stages[Config::stages];
      float partial[rows][pitch];
    };
    GemmPipeline<Config> ring;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const Origin origin = Place::own_tile(params, Place::schedule(params), Place::index());
    const unsigned steps = steps_of<Config>(origin.bounds);
    const int first_step = steps * Place::part() / Config::split;
    const int end_step = steps * (Place::part() + 1) / Config::split;
    start_ring<Config>(params, shared.ring);

    Origin corner = origin;
    if constexpr (Config::swapped) {
      corner.row = origin.column;
      corner.column = origin.row;
    }
    const int warp = warp_index();
    const bool is_math = warp < math_threads / 32;
    if (is_math) {
      pdl_wait();
      prefetch_inputs<typename Config::Epilogue, rows, span, math_threads>(params, corner, threadIdx.x);
      multiply_part(shared, end_step - first_step, warp);
    } else if (Config::block_scales && warp > math_threads / 32) {
      ScaleLoader<Config> loader(params, shared.ring);
      pdl_wait();
      loader.load(origin, first_step, end_step);
      loader.drain();
    } else if (elect_one()) {
      StageLoader<Config> loader(params, shared.stages, shared.ring);
      loader.load_first(origin, first_step, end_step);
      pdl_launch_dependents();
    }
    __syncwarp();
    cluster_sync<Place::blocks>();
    if (is_math) add_parts(params, shared, corner);
    // No block may leave while another still reads its part.
    if constexpr (Config::split > 1) cluster_sync_relaxed<Place::blocks>();
  }

  static void multiply_part(Shared& shared, int steps, int warp) {
    const int first_row = warp / 4 * Config::group_rows;
    typename Multiplier::Accumulators sum = {};
    if (steps > 0) {
      Multiplier multiplier(shared.stages, shared.ring, first_row);
      multiplier.multiply(sum, steps, Config::tile_k, [](int) {});
      multiplier.finish(sum);
    }
    // The part overwrites the stages, which another warpgroup may still be reading.
    barrier_sync(1, math_threads);
#pragma unroll
    for (int slab = 0; slab < Multiplier::slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Config::tile_n / 2; ++i) {
        const int row = first_row + 64 * slab + warp % 4 * 16 + fragment_row(lane_index(), i);
        const int column = fragment_column(lane_index(), i);
        (Config::swapped ? shared.partial[column][row] : shared.partial[row][column]) = sum[slab][i];
      }
    }
  }

  // The blocks that split a tile share out its strips. Each thread has several strips' loads in flight.
  static void add_parts(const Params& params, const Shared& shared, const Origin& corner) {
    constexpr int row_strips = span / 4;
    constexpr int share = divide_up(rows * row_strips, Config::split);

    constexpr int batch = lesser(divide_up(share, math_threads), greater(8 / Config::split, 2) / twins);
    const int live_rows = min(rows, Config::Epilogue::extents(params).row - corner.row);
    const int end = min((Place::part() + 1) * share, live_rows * row_strips);

    ThreadEpilogue<Config> epilogue(params);
#pragma unroll 1
    for (int first = Place::part() * share + threadIdx.x; first < end; first += batch * math_threads) {
      Strip<4> sums[batch][twins];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned strip = min(first + i * math_threads, end - 1);
        const u32 address = shared_address(&shared.partial[strip / row_strips][strip % row_strips * 4]);
#pragma unroll
        for (int twin = 0; twin < twins; ++twin)
          sums[i][twin] = sum_at(address + twin * span * sizeof(float));
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned strip = first + i * math_threads;
        if (strip >= end) break;
        epilogue.template store<4>(corner.moved(strip / row_strips, strip % row_strips * 4), sums[i]);
      }
    }
    epilogue.template store_partials<math_threads / 32>();
  }

  static Strip<4> sum_at(u32 address) {
    Strip<4> total;
#pragma unroll
    for (int part = 0; part < Config::split; ++part) {
      float values[4];
      const int rank = part * Place::tiles + Place::rank() % Place::tiles;
      load_from_cluster(Config::split > 1 ? map_to_rank(address, rank) : address, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] = part == 0 ? values[i] : total[i] + values[i];
    }
    return total;
  }
};

}  // namespace kiln
