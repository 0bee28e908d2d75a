// The first launch of attention's backward pass. A block fills one slot of the workspace: it takes the
// queries' statistics, clears their sums of dQ, and leaves each warp's share of the sinks' gradient.
#pragma once

#include "attention/backward_work.cuh"
#include "ptx/global.cuh"
#include "tile/reduction.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
struct BackwardPrepare {
  using Params = typename Config::Params;
  static constexpr int width = 8;
  static constexpr int rows_at_once = Config::threads / Config::across;

  static void run(const Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x == 0 && threadIdx.x < params.counter_count) params.counters[threadIdx.x] = 0;
    if (blockIdx.x >= params.slots) return;

    const QuerySlot<Config> slot(params);
    float sink_gradient = 0;
    if (!slot.tokens.empty()) {
      sink_gradient = take_statistics(params, slot);
      if constexpr (Config::sum_columns > 0) clear_sums(params.sums, slot.index);
    }
    if constexpr (Config::has_dsinks) {
      sink_gradient = fold_lanes<Sum>(sink_gradient);
      if (lane_index() == 0)
        params.dsinks[slot.index * (Config::threads / 32) + threadIdx.x / 32] = sink_gradient;
    }
  }

  // Returns this thread's share of the sink's gradient.
  static float take_statistics(const Params& params, const QuerySlot<Config>& slot) {
    constexpr int rounds = divide_up(Config::slot_queries, rows_at_once);
    const int first_row = threadIdx.x / Config::across;
    const int column = threadIdx.x % Config::across * width;
    // All loads come before any store, so that they are in flight together.
    float deltas[rounds];
    float log2_sums[rounds];
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int token = slot.tokens.first + first_row + round * rows_at_once;
      const Strip<width> o = Config::o(params, slot).template load<width>(token, column);
      const Strip<width> d_o = Config::d_o(params, slot).template load<width>(token, column);
      log2_sums[round] = Config::lse(params, slot).template load<1>(token, 0)[0] * params.to_base_2;
      deltas[round] = 0;
#pragma unroll
      for (int i = 0; i < width; ++i) deltas[round] = fmaf(o[i], d_o[i], deltas[round]);
    }

    auto& statistics = reinterpret_cast<Statistics<Config::slot_queries>*>(params.statistics)[slot.index];
    float sink_gradient = 0;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int row = first_row + round * rows_at_once;
      const float delta = fold_lanes<Sum, Config::across>(column < Config::value_size ? deltas[round] : 0);
      if (column > 0 || row >= Config::slot_queries) continue;
      const bool is_live = slot.tokens.first + row < slot.tokens.end && log2_sums[round] != -infinity();
      statistics.log2_sum[row] = is_live ? log2_sums[round] : infinity();
      statistics.delta[row] = is_live ? delta : 0;
      if constexpr (Config::has_dsinks) {
        if (is_live)
          sink_gradient -= fast_exp2(widen(params.sinks[slot.batch[1]]) * log2_e - log2_sums[round]) * delta;
      }
    }
    return sink_gradient;
  }

  static void clear_sums(float* sums, i64 slot) {
    constexpr int count = Config::slot_queries * Config::sum_columns;
#pragma unroll
    for (int first = 0; first < count; first += 4 * Config::threads) {
      const int i = first + 4 * threadIdx.x;
      store_if(i < count, sums + slot * count + i, {0, 0, 0, 0});
    }
  }
};

}  // namespace kiln
