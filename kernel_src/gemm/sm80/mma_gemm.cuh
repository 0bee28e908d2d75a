// The multistage GEMM on mma.sync and cp.async, for every GPU from Ampere on. All warps of a block fetch the
// stages of a pipeline, and each multiplies its own rows, columns and part of K (sliced-K) of every stage.
//
// Besides an epilogue (tile/epilogue.cuh), Config has, for example:
//
//   static constexpr int tile_m = 128, tile_n = 128, tile_k = 64, stages = 3;
//   static constexpr int warps_m = 2, warps_n = 2, warps_k = 1;
//   static constexpr int promotion_k = 0;  // if positive, partial sums are scaled and added this often
//   struct A {                             // and likewise B, and Dual for a dual GEMM
//     ...                                  // an operand as tile/widen.cuh declares it
//     static constexpr int extent = 128, span = 128;  // rows in a stage; of the result (half, if dual)
//     static constexpr bool transposed = false, constant = false;
//     static constexpr bool ragged = false;  // its contiguous axis may end within 16 bytes
//     static View data(params, at);          // as stored
//   };
//
// Params has the sizes `k` and `raster_group`.
#pragma once

#include "gemm/sm80/operand.cuh"
#include "gemm/sm80/partial_sums.cuh"

namespace kiln {

template <class Config>
class MmaGemm {
 public:
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using Origin = Position<Config::batch_axes>;
  using A = typename Config::A;
  using B = typename Config::B;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    auto schedule =
        gemm_schedule<Config, A::span, B::span>(params, Epilogue::extents(params), params.raster_group);
    ThreadEpilogue<Config> epilogue(params);
    pdl_wait();
    pdl_launch_dependents();
    for (unsigned tile = blockIdx.x; schedule.reaches(tile); tile += gridDim.x) {
      const Origin origin = schedule[tile];
      prefetch_inputs<Epilogue, A::span, B::span, Config::threads>(params, origin, threadIdx.x);
      Sums sums = {};
      if (origin.bounds.k_begin < origin.bounds.k_end) MmaGemm(params, shared, origin).multiply(sums);
      stage_sums(sums, shared);
      shared.sums.finish(origin, epilogue);
    }
    epilogue.template store_partials<Config::threads / 32>();
  }

 private:
  static constexpr int stages = Config::stages;
  static constexpr int warp_rows = Config::tile_m / Config::warps_m;
  static constexpr int warp_columns = Config::tile_n / Config::warps_n;
  static constexpr int warp_k = Config::tile_k / Config::warps_k;
  static constexpr int slice_k = mma_k<typename A::Element>;
  static constexpr int slices = warp_k / slice_k;

  static int warp() { return threadIdx.x / 32; }
  static int first_row() { return warp() % Config::warps_m * warp_rows; }
  static int first_column() { return warp() / Config::warps_m % Config::warps_n * warp_columns; }
  static int part() { return warp() / (Config::warps_m * Config::warps_n) % Config::warps_k; }

  struct Stage {
    StagedOperand<Config, A> a;
    StagedOperand<Config, B> b;
  };
  union Shared {
    Stage pipeline[stages];
    PartialSums<Config, Config::warps_k, 8> sums;
  };
  struct Slice {
    Fragments<Config, A, warp_rows / 16> a;
    Fragments<Config, B, warp_columns / 16> b;
  };
  using Sums = float[warp_rows / 16][warp_columns / 8][4];

  MmaGemm(const Params& params, Shared& shared, const Origin& origin)
      : params_(params), pipeline_(shared.pipeline), origin_(origin) {}

  // Each slice is loaded while the one before is multiplied, across the end of a stage too.
  void multiply(Sums& sums) {
    constexpr int fetching_slices = greater(slices - 1, 1);
    int k = origin_.bounds.k_begin;
#pragma unroll 1
    for (int current = 0; current < stages - 1; ++current) {
      fetch(pipeline_[current], k + current * Config::tile_k, 0, 1);
      cp_async_commit();
    }
    int current = 0;
    int free_stage = stages - 1;
    await(pipeline_[current], k);
    Slice next;
    load(next, pipeline_[current], 0);

#pragma unroll 1
    for (; k < origin_.bounds.k_end; k += Config::tile_k) {
      Sums partial;
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        const Slice present{next.a.widened(), next.b.widened()};
        if (slice + 1 < slices) load(next, pipeline_[current], slice + 1);
        if (slice < fetching_slices)
          fetch(pipeline_[free_stage], k + (stages - 1) * Config::tile_k, slice, fetching_slices);
        if (slice + 1 == slices) {
          cp_async_commit();
          free_stage = current;
          current = current + 1 == stages ? 0 : current + 1;
          await(pipeline_[current], k + Config::tile_k);
          load(next, pipeline_[current], 0);
        }
        multiply_slice(present, slice, partial, sums);
      }
    }
    // The sums take the pipeline's place.
    cp_async_wait_all();
    __syncthreads();
  }

  // Visits A, B and any dual of B: the side, its part of the stage, where in that it goes, and its window.
  template <class Visit>
  void each_operand(Stage& stage, int k, Visit visit) const {
    const Bounds& bounds = origin_.bounds;
    const Window columns{origin_.column, Epilogue::extents(params_).column, k, bounds.k_end};
    visit(A{}, stage.a, 0, Window{origin_.row, bounds.live_end, k, bounds.k_end});
    visit(B{}, stage.b, 0, columns);
    if constexpr (Epilogue::gemms > 1) visit(typename Config::Dual{}, stage.b, B::span, columns);
  }

  // A stage past the end of K reads no data.
  void fetch(Stage& stage, int k, int part, int parts) const {
    each_operand(stage, k, [&]<class Side>(Side, auto& staged, int first, const Window& window) {
      staged.data.fetch(Side::data(params_, origin_), first, window, part, parts);
      if constexpr (Side::scaling != Scaling::none) {
        if (part == 0)
          staged.scales.fetch(Side::scales(params_, origin_), first, window.outer, k, threadIdx.x);
      }
    });
  }

  // Returns once the stage can be read, and every warp has read all of the one before.
  void await(Stage& stage, int k) const {
    cp_async_wait<stages - 2>();
    each_operand(stage, k, [&]<class Side>(Side, auto& staged, int first, const Window& window) {
      if constexpr (Side::scaling != Scaling::none)
        staged.scales.prepare(Side::scales(params_, origin_), first, window.outer, k, threadIdx.x);
    });
    __syncthreads();
  }

  static void load(Slice& into, const Stage& stage, int slice) {
    into.a.load(stage.a, first_row(), part() * warp_k, slice * slice_k);
    into.b.load(stage.b, first_column(), part() * warp_k, slice * slice_k);
  }

  // With promotion, products accumulate in `partial` for Config::promotion_k of K, and are then scaled and
  // added in f32.
  static void multiply_slice(const Slice& operands, int slice, Sums& partial, Sums& sums) {
    constexpr int promotion_slices = greater(Config::promotion_k / slice_k, 1);
#pragma unroll
    for (int i = 0; i < warp_rows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < warp_columns / 8; ++j) {
        float* sum = Config::promotion_k > 0 ? partial[i][j] : sums[i][j];
        if (Config::promotion_k > 0 && slice % promotion_slices == 0) sum[0] = sum[1] = sum[2] = sum[3] = 0;
        const u32* b = operands.b.registers[j / 2] + j % 2 * 2;
        mma<typename A::Element, typename B::Element>(sum, operands.a.registers[i], b[0], b[1]);
        if (Config::promotion_k > 0 && (slice + 1) % promotion_slices == 0) {
#pragma unroll
          for (int e = 0; e < 4; ++e)
            sums[i][j][e] += operands.a.scaled(operands.b.scaled(sum[e], j / 2, j % 2, e % 2), i, e / 2);
        }
      }
    }
  }

  static void stage_sums(const Sums& sums, Shared& shared) {
    const u32 corner = shared_address(&shared.sums.parts[part()][first_row() + fragment_row(lane_index(), 0)]
                                                        [first_column() + fragment_column(lane_index(), 0)]);
#pragma unroll
    for (int i = 0; i < warp_rows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < warp_columns / 8; ++j) {
        const float* pair = sums[i / 2][j] + i % 2 * 2;
        store_shared(corner + 8 * i * sizeof(shared.sums.parts[0][0]) + 8 * j * sizeof(float), pair[0],
                     pair[1]);
      }
    }
  }

  const Params& params_;
  Stage* pipeline_;
  const Origin& origin_;
};

}  // namespace kiln
