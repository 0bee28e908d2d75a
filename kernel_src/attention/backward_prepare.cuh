// The preprocess of attention's backward pass. A block fills one slot of the workspace: it writes the
// RowStats, clears dQ's accumulator, and leaves each warp's share of dSinks. Beside backward_work.cuh's,
// Config has has_score_function, has_dsinks, `across` (threads to a row), and the Views o, d_o and lse, each
// of (params, slot). With packed sequences it also has the gradients as the main kernels do, whose spare rows
// are zeroed here.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/spare_rows.cuh"
#include "ptx/global.cuh"
#include "tile/reduction.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
struct BackwardPrepare {
  using Params = typename Config::Params;
  static constexpr int width = 8;
  static constexpr int rows_at_once = Config::threads / Config::across;
  static constexpr float largest_fine_lse = 1 << 22;

  static void run(const Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    if (blockIdx.x == 0 && threadIdx.x < params.counter_count) params.counters[threadIdx.x] = 0;
    if constexpr (Config::packed_queries) zero_spare_rows(params);
    if (blockIdx.x >= params.slots) return;

    const QuerySlot<Config> slot(params);
    float dsink = 0;
    if (!slot.tokens.empty()) {
      dsink = write_row_stats(params, slot);
      if constexpr (Config::dq_columns > 0) clear_dq_accum(params.dq_accum, slot.index);
    }
    if constexpr (Config::has_dsinks) {
      dsink = fold_lanes<Sum>(dsink);
      if (lane_index() == 0) params.dsinks[slot.index * (Config::threads / 32) + threadIdx.x / 32] = dsink;
    }
  }

  static void zero_spare_rows(const Params& params) {
    const SpareRows<Config::threads / 32> queries(params.cu_seqlens_q, params.sequences, params.queries);
    const SpareRows<Config::threads / 32> keys(params.cu_seqlens_kv, params.sequences, params.keys);
    if constexpr (Config::has_dq) {
      queries.template fill<Config::head_size>(0, 1, params.heads, params.dq_column_stride,
                                               [&](const RowIndex& at) { return Config::dq(params, at); });
    }
    if constexpr (Config::has_dk) {
      keys.template fill<Config::head_size>(0, params.splits, params.key_heads, params.dk_column_stride,
                                            [&](const RowIndex& at) { return Config::dk(params, at); });
    }
    if constexpr (Config::has_dv) {
      keys.template fill<Config::value_size>(0, params.splits, params.key_heads, params.dv_column_stride,
                                             [&](const RowIndex& at) { return Config::dv(params, at); });
    }
  }

  static bool is_large(float lse) { return fabsf(lse) > largest_fine_lse && lse != -infinity(); }

  // Each warp finds out for itself.
  static bool has_coarse_lse(const Params& params, const QuerySlot<Config>& slot) {
    bool found = Config::has_score_function;
#pragma unroll
    for (int row = 0; row < Config::slot_queries; row += 32) {
      const int token = slot.tokens.first + row + lane_index();
      found |= is_large(Config::lse(params, slot).template load<1>(token, 0)[0] * params.to_base_e);
    }
    return __any_sync(full_mask, found);
  }

  // A large LSE may have been rounded up by enough to flush all of P. Lowered by more than that, it
  // takes the row's largest P to 1, where the main kernels clamp it.
  static float rounded_down(float lse) {
    return is_large(lse) ? fmaxf(fmaf(fabsf(lse), -0x1p-22f, lse), lowest_finite) : lse;
  }

  // Returns this thread's share of dSinks.
  static float write_row_stats(const Params& params, const QuerySlot<Config>& slot) {
    constexpr int rounds = divide_up(Config::slot_queries, rows_at_once);
    const int first_row = threadIdx.x / Config::across;
    const int column = threadIdx.x % Config::across * width;
    // All loads come before any store, so that they are in flight together.
    float delta_parts[rounds];
    float lse[rounds];
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int token = slot.tokens.first + first_row + round * rows_at_once;
      const Strip<width> o = Config::o(params, slot).template load<width>(token, column);
      const Strip<width> d_o = Config::d_o(params, slot).template load<width>(token, column);
      lse[round] = Config::lse(params, slot).template load<1>(token, 0)[0] * params.to_base_e;
      delta_parts[round] = 0;
#pragma unroll
      for (int i = 0; i < width; ++i) delta_parts[round] = fmaf(o[i], d_o[i], delta_parts[round]);
    }

    const bool is_coarse = has_coarse_lse(params, slot);
    auto& row_stats = reinterpret_cast<RowStats<Config::slot_queries>*>(params.row_stats)[slot.index];
    if (threadIdx.x == 0) row_stats.is_coarse = is_coarse;
    float dsink = 0;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int row = first_row + round * rows_at_once;
      const float delta =
          fold_lanes<Sum, Config::across>(column < Config::value_size ? delta_parts[round] : 0);
      if (column > 0 || row >= Config::slot_queries) continue;
      // Where a bias hides every key, the LSE has lost their number, and each would get P = 1.
      const float least = Config::has_score_function ? -largest_fine_lse : lowest_finite;
      const bool is_live = slot.tokens.first + row < slot.tokens.end && !(lse[round] < least);
      row_stats.lse[row] =
          is_live ? (is_coarse ? rounded_down(lse[round]) : lse[round] * log2_e) : infinity();
      row_stats.delta[row] = is_live ? delta : 0;
      if constexpr (Config::has_dsinks) {
        if (is_live) dsink -= fast_exp2((widen(params.sinks[slot.batch[1]]) - lse[round]) * log2_e) * delta;
      }
    }
    return dsink;
  }

  static void clear_dq_accum(float* dq_accum, i64 slot) {
    constexpr int count = Config::slot_queries * Config::dq_columns;
#pragma unroll
    for (int first = 0; first < count; first += 4 * Config::threads) {
      const int i = first + 4 * threadIdx.x;
      store_if(i < count, dq_accum + slot * count + i, {0, 0, 0, 0});
    }
  }
};

}  // namespace kiln
