// The warps that load the block scales of the Hopper GEMMs. Scales may have any layout and alignment, so they
// do not go by TMA.
#pragma once

#include "gemm/sm90/stage.cuh"
#include "ptx/global.cuh"

namespace kiln {

// One operand's scales. Where each row has its own along K, a step of them touches a cache line for each row,
// which takes shared memory's time from wgmma. So four steps' are loaded at once, and wait in registers.
template <class Config, class Side>
class SideScales {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;

  SideScales(const Params& params, const Origin& origin, int first_block) : params_(params), origin_(origin) {
    if constexpr (Side::scales_in_fours) {
      load_four(first_block / 4 * 4);
#pragma unroll 1
      for (int block = 0; block < first_block % 4; ++block) move_up();
    }
  }

  // Takes the blocks of K in their order.
  void put(float* scales, int block, bool has_next) {
    if constexpr (Side::scales_in_fours) {
      each_scale([&](int round, int i) { scales[i] = fours_[round].x; });
      move_up();
      if (block % 4 == 3 && has_next) load_four(block + 1);
    } else if constexpr (Side::scale_run > 0) {
      each_scale([&](int, int i) {
        if constexpr (Config::f32_scales) {
          cp_async_padded<4>(shared_address(scales + i), address(i, block), 4);
        } else {
          scales[i] = widen(*address(i, block));
        }
      });
    }
  }

 private:
  static constexpr int threads = 32 * Config::scale_warps, rounds = divide_up(scale_count<Side>, threads);

  static void each_scale(auto visit) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int i = round * threads + threadIdx.x % threads;
      if (i < scale_count<Side>) visit(round, i);
    }
  }

  auto address(int i, int block) const {
    const unsigned place = i * Side::scale_run;
    const int first = is_same<Side, typename Config::A> ? origin_.row : origin_.column;
    return Side::scale(params_, origin_, place / Side::span, first + place % Side::span, block * promotion_k);
  }

  void load_four(int block) {
    each_scale(
        [&](int round, int i) { fours_[round] = *reinterpret_cast<const float4*>(address(i, block)); });
  }

  // Registers cannot be indexed.
  void move_up() {
#pragma unroll
    for (int round = 0; round < rounds; ++round)
      fours_[round] = {fours_[round].y, fours_[round].z, fours_[round].w, 0};
  }

  const Params& params_;
  const Origin& origin_;
  float4 fours_[greater(rounds, 1)];
};

// Used by Config::scale_warps whole warps.
template <class Config>
class ScaleProducer {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;

  ScaleProducer(const Params& params, GemmPipeline<Config>& pipeline)
      : params_(params), pipeline_(pipeline) {}

  void load(const Origin& origin, int first_step, int end_step) {
    constexpr int blocks = Config::tile_k / promotion_k;
    if (first_step == end_step) return;
    SideScales<Config, typename Config::A> of_a(params_, origin, first_step * blocks);
    SideScales<Config, typename Config::B> of_b(params_, origin, first_step * blocks);
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      state_.wait_until_empty(pipeline_);
#pragma unroll
      for (int block = 0; block < blocks; ++block) {
        float* scales = pipeline_.scales_at(state_.stage, block);
        const bool has_next = block + 1 < blocks || step + 1 < end_step;
        of_b.put(scales, step * blocks + block, has_next);
        of_a.put(scales + pipeline_.b_scales, step * blocks + block, has_next);
      }
      if constexpr (Config::f32_scales) {
        pipeline_.full[state_.stage].arrive_after_cp_async();
      } else {
        pipeline_.full[state_.stage].arrive_if(true);
      }
      if constexpr (GemmPipeline<Config>::scales_in_fours) state_.publish_as_warp(pipeline_);
      state_.advance();
    }
  }

  // Copies must not outlive the threads that started them.
  void finish() const { cp_async_wait_all(); }

 private:
  const Params& params_;
  GemmPipeline<Config>& pipeline_;
  PipelineState<Config::stages> state_;
};

}  // namespace kiln
