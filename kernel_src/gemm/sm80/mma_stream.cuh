// The GEMM for few rows, whose time is that of reading B, the weights. They go from global memory straight
// to registers, 16 bytes to a lane, and take mma.sync's 16-row side, so a tile can be 8 rows high. The warps
// of a block take steps of K in turn (sliced-K).
//
// Config has the tile and the operands of gemm/sm80/mma_gemm.cuh, and `int run`: the elements along K that a
// lane loads together.
#pragma once

#include "gemm/sm80/lane_share.cuh"
#include "gemm/sm80/partial_sums.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace kiln {

template <class Config>
class MmaStream {
 public:
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using Origin = Position<Config::batch_axes>;
  using A = typename Config::A;
  using B = typename Config::B;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    auto schedule = gemm_schedule<Config, A::span, B::span>(params, Epilogue::extents(params), 8);
    ThreadEpilogue<Config> epilogue(params);
    constexpr bool is_grouped = Config::group_form != GroupForm::none;
    if constexpr (!B::constant && !is_grouped) prefetch_weights(params, schedule[blockIdx.x]);
    if constexpr (!B::constant || is_grouped) pdl_wait();
    for (unsigned tile = blockIdx.x; schedule.reaches(tile); tile += gridDim.x) {
      const Origin origin = schedule[tile];
      Sums sums = {};
      multiply(params, origin, shared.rows[threadIdx.x / 32], sums);
      // The sums take the place of the rows.
      __syncthreads();
      stage_sums(sums, shared);
      shared.sums.finish(origin, epilogue);
    }
    epilogue.template store_partials<warps>();
  }

 private:
  static constexpr int warps = Config::threads / 32;
  static constexpr int round_k = warps * Config::tile_k;
  // Lanes hold rows and columns in groups of eight.
  static constexpr int row_groups = Config::tile_m / 8;
  static constexpr int column_groups = Config::tile_n / 8;
  // Eight elements of K from each lane make two mma.
  static constexpr int eights = Config::tile_k / 32;

  union Shared {
    StepRows<Config> rows[warps];
    PartialSums<Config, warps, 4> sums;
  };
  using Sums = float[column_groups / 2][row_groups][4];
  using Weights = LaneShare<Config, B>;
  using Rows = u32[eights][row_groups][4];

  struct Step {
    LaneShare<Config, A> a[row_groups];
    Weights b[column_groups];
    // Scales that apply to sums: a step lies within one block.
    float row_scales[row_groups][2];
    float column_scales[column_groups];
  };

  // Visits the lane's column of each group: B or its dual, the group and the column. Columns past the edge
  // repeat the edge.
  template <class Visit>
  static void each_column(const Params& params, const Origin& origin, Visit visit) {
#pragma unroll
    for (int group = 0; group < B::span / 8; ++group) {
      const int column =
          min(origin.column + 8 * group + lane_index() / 4, Epilogue::extents(params).column - 1);
      visit(B{}, group, column);
      if constexpr (Epilogue::gemms > 1) visit(typename Config::Dual{}, column_groups / 2 + group, column);
    }
  }

  static int first_k() { return warp_index() * Config::tile_k; }

  // Before pdl_wait(), the first steps' weights are prefetched into L2. Asking for more
  // than can arrive in that time delays the loads that follow.
  static void prefetch_weights(const Params& params, const Origin& origin) {
    const int bytes = min(params.k, round_k) * bits_of<typename B::Stored> / 8;
    const int end = min(origin.column + B::span, Epilogue::extents(params).column);
    if (bytes == 0 || lane_index() > 0) return;
    const auto prefetch = [&](const auto& view) {
      for (int column = origin.column + threadIdx.x / 32; column < end; column += warps)
        prefetch_bytes(view.base + column * view.row_stride, bytes);
    };
    prefetch(B::data(params, origin));
    if constexpr (Epilogue::gemms > 1) prefetch(Config::Dual::data(params, origin));
  }

  static void multiply(const Params& params, const Origin& origin, StepRows<Config>& staged, Sums& sums) {
    const int end = origin.bounds.k_end;
    int k = first_k();
    Step next;
    // Constant weights are loaded before pdl_wait().
    if (k < end) fetch_weights(params, origin, k, next);
    pdl_wait();
    pdl_launch_dependents();
    prefetch_inputs<Epilogue, A::span, B::span, Config::threads>(params, origin, threadIdx.x);
    if (k < end) fetch_rows(params, origin, k, staged, next);
#pragma unroll 1
    for (; k < end; k += round_k) {
      Step step = next;
      cp_async_wait_all();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < row_groups; ++i) step.a[i].read(staged, 8 * i + lane_index() / 4);
      __syncwarp();
      Rows rows;
#pragma unroll
      for (int i = 0; i < eights * row_groups; ++i)
        step.a[i / eights].take(i % eights, rows[i % eights][i / eights]);
      const bool is_folded = folds(step);
      // The next loads start only once this step's have arrived: the scoreboard cannot tell the two apart.
      if (k + round_k < end) {
        fetch_weights(params, origin, k + round_k, next);
        fetch_rows(params, origin, k + round_k, staged, next);
      }
      if (is_folded) {
        multiply_step<Weights::can_fold()>(rows, step, sums);
      } else {
        multiply_step<false>(rows, step, sums);
      }
    }
  }

  static void fetch_weights(const Params& params, const Origin& origin, int k, Step& step) {
    each_column(params, origin, [&]<class Source>(Source, int group, int column) {
      step.b[group].fetch(Source::data(params, origin), column, k, params.k);
      step.b[group].template fetch_scales<Source>(params, origin, column, k);
      if constexpr (B::scaling == Scaling::sums)
        step.column_scales[group] = widen(*Source::scales(params, origin).at(column, k));
    });
  }

  static void fetch_rows(const Params& params, const Origin& origin, int k, StepRows<Config>& staged,
                         Step& step) {
    staged.fetch(A::data(params, origin), origin.row, origin.bounds.live_end, k, params.k);
#pragma unroll
    for (int i = 0; i < row_groups; ++i) {
      const int first = origin.row + 8 * i;
      step.a[i].template fetch_scales<A>(params, origin, first + lane_index() / 4, k);
      if constexpr (A::scaling == Scaling::sums) {
#pragma unroll
        for (int e = 0; e < 2; ++e)
          step.row_scales[i][e] =
              widen(*A::scales(params, origin).at(first + fragment_column(lane_index(), e), k));
      }
    }
  }

  static bool folds(const Step& step) {
    if constexpr (Weights::can_fold()) {
      bool all = true;
#pragma unroll
      for (const Weights& weights : step.b) all &= weights.folds();
      return __all_sync(full_mask, all);
    }
    return false;
  }

  template <bool Folded>
  static void multiply_step(const Rows& rows, const Step& step, Sums& sums) {
    if constexpr (A::scaling != Scaling::sums && B::scaling != Scaling::sums) {
      accumulate<Folded>(rows, step, sums);
    } else {
      Sums partial = {};
      accumulate<Folded>(rows, step, partial);
#pragma unroll
      for (int j = 0; j < column_groups; ++j) {
#pragma unroll
        for (int i = 0; i < 2 * row_groups; ++i) {
          const int e = j % 2 * 2 + i % 2;
          sums[j / 2][i / 2][e] += partial[j / 2][i / 2][e] *
                                   (A::scaling == Scaling::sums ? step.row_scales[i / 2][i % 2] : 1) *
                                   (B::scaling == Scaling::sums ? step.column_scales[j] : 1);
        }
      }
    }
  }

  template <bool Folded>
  static void accumulate(const Rows& rows, const Step& step, Sums& sums) {
#pragma unroll
    for (int index = 0; index < eights * column_groups / 2; ++index) {
      const int eight = index / (column_groups / 2), j = index % (column_groups / 2);
      u32 upper[4], lower[4];
      step.b[2 * j].template take<Folded>(eight, upper);
      step.b[2 * j + 1].template take<Folded>(eight, lower);
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
        const u32 weights[] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
#pragma unroll
        for (int i = 0; i < row_groups; ++i)
          mma<typename B::Element>(sums[j][i], weights, rows[eight][i][pair], rows[eight][i][pair + 1]);
      }
    }
  }

  // The accumulators hold the tile transposed.
  static void stage_sums(const Sums& sums, Shared& shared) {
#pragma unroll
    for (int j = 0; j < column_groups / 2; ++j) {
#pragma unroll
      for (int i = 0; i < 4 * row_groups; ++i) {
        shared.sums.parts[threadIdx.x / 32][fragment_column(lane_index(), i)]
                         [16 * j + fragment_row(lane_index(), i)] = sums[j][i / 4][i % 4];
      }
    }
  }
};

}  // namespace kiln
