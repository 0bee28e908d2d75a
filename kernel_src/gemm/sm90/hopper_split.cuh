// The Hopper GEMM for few rows or few tiles, with split-K. Each block computes one tile over a part of K, and
// the blocks of a cluster add their parts in a fixed order through distributed shared memory.
// Config has the members that gemm/sm90/stage.cuh lists, and `bool swap_ab`. With it, the kernel computes the
// transposed GEMM, so that the weights take wgmma's 64-row side and a tile can be as few as 8 tokens wide.
// The way through shared memory transposes it back. With `int least_n` under tile_n, the tile is flexible: it
// has a main loop for each width from there on, in steps of 8.
#pragma once

#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/producer.cuh"
#include "tile/epilogue.cuh"
#include "tile/named_barrier.cuh"

namespace kiln {

template <class Config>
struct HopperSplit {
  using Params = typename Config::Params;
  using Place = ClusterPlace<Config>;
  using Loop = Mainloop<Config>;
  using Origin = Position<Config::batch_axes>;
  static constexpr int consumer_threads = Config::consumers * warpgroup_threads;

  // The tile as the output has it. The padding spreads a warp's accumulators over the banks.
  static constexpr int rows = Config::swap_ab ? Config::tile_n : Config::tile_m;
  static constexpr int columns = Config::swap_ab ? Config::tile_m : Config::tile_n;
  static constexpr int duals = Config::Epilogue::gemms;
  static constexpr int span = columns / duals;
  static constexpr int pitch = columns + (Config::swap_ab ? 4 : 8);

  struct Shared {
    union {
      Stage<Config> stages[Config::stages];
      float partial[rows][pitch];
    };
    GemmPipeline<Config> pipeline;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const Origin origin = Place::own_tile(params, Place::schedule(params), Place::index());
    const unsigned steps = steps_of<Config>(origin.bounds);
    const int first_step = steps * Place::part() / Config::split_k;
    const int end_step = steps * (Place::part() + 1) / Config::split_k;
    init_pipeline<Config>(params, shared.pipeline);

    Origin corner = origin;
    if constexpr (Config::swap_ab) {
      corner.row = origin.column;
      corner.column = origin.row;
    }
    const int warp = warp_index();
    const bool is_consumer = warp < consumer_threads / 32;
    if (is_consumer) {
      pdl_wait();
      prefetch_inputs<typename Config::Epilogue, rows, span, consumer_threads>(params, corner, threadIdx.x);
      multiply_part(shared, Place::width(params), end_step - first_step, warp);
    } else if (Config::block_scales && warp > consumer_threads / 32) {
      if constexpr (Config::block_scales) {
        ScaleProducer<Config> producer(params, shared.pipeline);
        pdl_wait();
        producer.load(origin, first_step, end_step);
        producer.finish();
      }
    } else if (elect_one()) {
      Producer<Config> producer(params, shared.stages, shared.pipeline);
      producer.load_first(origin, first_step, end_step);
      pdl_launch_dependents();
    }
    __syncwarp();
    cluster_sync<Place::blocks>();
    if (is_consumer) add_parts(params, shared, corner);
    // No block may leave while another still reads its part.
    if constexpr (Config::split_k > 1) cluster_sync_relaxed<Place::blocks>();
  }

  static void multiply_part(Shared& shared, int width, int steps, int warp) {
    const int first_row = warp / 4 * Config::consumer_rows;
    typename Loop::Accumulators sum = {};
    if (steps > 0)
      multiply<Config::tile_n>(Loop(shared.stages, shared.pipeline, first_row), sum, width, steps);
    // The partial sums overwrite the stages, which another warpgroup may still be reading.
    barrier_sync(NamedBarrier::split_k_stages_free, consumer_threads);
#pragma unroll
    for (int slab = 0; slab < Loop::slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Config::tile_n / 2; ++i) {
        const int row = first_row + 64 * slab + warp % 4 * 16 + fragment_row(lane_index(), i);
        const int column = fragment_column(lane_index(), i);
        (Config::swap_ab ? shared.partial[column][row] : shared.partial[row][column]) = sum[slab][i];
      }
    }
  }

  template <int Width>
  static void multiply(Loop mainloop, typename Loop::Accumulators& sum, int width, int steps) {
    if constexpr (Width > Config::least_n) {
      if (width < Width) return multiply<Width - 8>(mainloop, sum, width, steps);
    }
    mainloop.template multiply<Width>(sum, steps, Config::tile_k, [](int) {});
    mainloop.finish(sum);
  }

  // The blocks that split a tile share out its strips. Each thread has several strips' loads in flight.
  static void add_parts(const Params& params, const Shared& shared, const Origin& corner) {
    constexpr int row_strips = span / 4;
    constexpr int share = divide_up(rows * row_strips, Config::split_k);

    constexpr int batch = lesser(divide_up(share, consumer_threads), greater(8 / Config::split_k, 2) / duals);
    const int live_rows = min(Config::swap_ab ? Place::width(params) : rows,
                              Config::Epilogue::extents(params).row - corner.row);
    const int end = min((Place::part() + 1) * share, live_rows * row_strips);

    ThreadEpilogue<Config> epilogue(params);
#pragma unroll 1
    for (int first = Place::part() * share + threadIdx.x; first < end; first += batch * consumer_threads) {
      Strip<4> sums[batch][duals];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned strip = min(first + i * consumer_threads, end - 1);
        const u32 address = shared_address(&shared.partial[strip / row_strips][strip % row_strips * 4]);
#pragma unroll
        for (int dual = 0; dual < duals; ++dual)
          sums[i][dual] = sum_at(address + dual * span * sizeof(float));
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned strip = first + i * consumer_threads;
        if (strip >= end) break;
        epilogue.template store<4>(corner.moved(strip / row_strips, strip % row_strips * 4), sums[i]);
      }
    }
    epilogue.template store_partials<consumer_threads / 32>();
  }

  static Strip<4> sum_at(u32 address) {
    Strip<4> total;
#pragma unroll
    for (int part = 0; part < Config::split_k; ++part) {
      float values[4];
      const int rank = part * Place::tiles + Place::rank() % Place::tiles;
      load_from_cluster(Config::split_k > 1 ? map_to_rank(address, rank) : address, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] = part == 0 ? values[i] : total[i] + values[i];
    }
    return total;
  }
};

}  // namespace kiln
