// The GEMM of FP8 and FP4 for SM120: Hopper's persistent kernel, with a main loop on block-scaled mma.sync.
//
// Config has the members that gemm/sm90/hopper_gemm.cuh and gemm/scale_chunks.cuh list. Its K counts bytes.
#pragma once

#include "gemm/scale_chunks.cuh"
#include "gemm/sm90/hopper_gemm.cuh"
#include "ptx/mma.cuh"
#include "ptx/scaled_mma.cuh"

namespace kiln {

// As with wgmma, a warp has 16 rows of each slab of 64, and all the columns.
template <class Config>
class ScaledMmaMainloop {
 public:
  static constexpr int slabs = Config::consumer_rows / 64;
  using Accumulators = float[slabs][Config::tile_n / 2];
  using StagePipeline = ChunkPipeline<Config>;
  using ScaleLoader = ChunkProducer<Config>;

  ScaledMmaMainloop(Stage<Config>* stages, StagePipeline& pipeline, int first_row)
      : stages_(stages), pipeline_(pipeline), first_row_(first_row + threadIdx.x / 32 % 4 * 16) {}

  // `sum` starts as zeros.
  template <class Callback>
  void multiply(Accumulators& sum, int steps, int /*last_k*/, Callback callback) {
    take(steps, [&](int step) {
      multiply_stage(sum);
      callback(step);
    });
  }
  void finish(Accumulators& /*sum*/) {}
  void discard(int steps) {
    take(steps, [](int) {});
  }
  void skip(int steps) { state_.skip(steps); }

 private:
  static constexpr int slice_bytes = 32;
  static constexpr int column_chunks = divide_up(Config::tile_n, 128);

  template <class Use>
  void take(int steps, Use use) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      state_.wait_until_full(pipeline_);
      use(step);
      state_.release_as_warp(pipeline_);
      state_.advance();
    }
  }

  // A lane has the scales of every 32nd column, from one that is its own.
  struct Scales {
    u32 rows[slabs];
    u32 columns[column_chunks][4];
  };

  void load_scales(Scales& scales, int k_chunk) const {
    const int lane = lane_index();
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      const int row = first_row_ + 64 * slab + lane / 4 + lane % 2 * 8;
      scales.rows[slab] = load_shared(pipeline_.a_scales[state_.stage].address(k_chunk, row));
    }
#pragma unroll
    for (int chunk = 0; chunk < column_chunks; ++chunk) {
      load_shared(
          pipeline_.b_scales[state_.stage].address(k_chunk, 128 * chunk) + 16 * (lane % 4 * 8 + lane / 4),
          scales.columns[chunk]);
    }
  }

  void multiply_stage(Accumulators& sum) const {
    const Stage<Config>& stage = stages_[state_.stage];
    const int lane = lane_index();
    Scales scales;
#pragma unroll
    for (int k = 0; k < Config::tile_k; k += slice_bytes) {
      const int block = k / slice_bytes * Config::k_chunks;
      if constexpr (Config::block_scales) {
        if (block % 4 == 0) load_scales(scales, block / 4);
      }
      u32 a[slabs][4];
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab)
        ldmatrix(stage.a.tile.address(first_row_ + lane % 16, k + lane / 16 * 16) + 64 * slab * 128, a[slab]);
      const u32 first_columns = stage.b.tile.address(lane % 8 + lane / 16 * 8, k + lane / 8 % 2 * 16);
#pragma unroll
      for (int n = 0; n < Config::tile_n; n += 16) {
        u32 b[4];
        ldmatrix(first_columns + n * 128, b);
#pragma unroll
        for (int i = 0; i < 2 * slabs; ++i) {
          const int slab = i / 2, half = i % 2, column = n + 8 * half;
          MmaScales chosen;
          if constexpr (Config::block_scales) {
            chosen = {scales.rows[slab], scales.columns[column / 128][column / 32 % 4],
                      static_cast<u16>(block % 4), static_cast<u16>(column / 8 % 4)};
          }
          scaled_mma<typename Config::A::Element, typename Config::B::Element,
                     Config::block_scales ? Config::scale_block : 32>(sum[slab] + column / 2, a[slab],
                                                                      b[2 * half], b[2 * half + 1], chosen);
        }
      }
    }
  }

  Stage<Config>* stages_;
  StagePipeline& pipeline_;
  PipelineState<Config::stages> state_;
  int first_row_;
};

template <class Config>
using Sm120Gemm = HopperGemm<Config, ScaledMmaMainloop<Config>>;

}  // namespace kiln
