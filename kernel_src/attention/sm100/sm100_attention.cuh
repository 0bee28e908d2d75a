// Attention forward on tcgen05, in 16 bits. Hopper's producers load it, one more warp issues the MMAs,
// and each of one or two warpgroups takes the softmax of 128 rows.
//
// A warp sees its 32 lanes of tensor memory as two fragments of 16 rows, so masks, functions, the softmax and
// the epilogue are those of the other kernels.
//
// Config has the members that attention/sm90/hopper_attention.cuh lists, but `overlaps`, and:
//   int tensor_columns = 512;
#pragma once

#include "attention/epilogue.cuh"
#include "attention/scores.cuh"
#include "attention/sm100/forward_mma.cuh"
#include "attention/sm90/forward_producer.cuh"

namespace kiln {

template <class Config>
class Sm100Attention {
 public:
  using Params = typename Config::Params;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const int warp = warp_index();
    if (warp == mma_warp) tensor_allocate<1>(shared.handover.first_column, Config::tensor_columns);
    if (threadIdx.x == 0) {
      shared.handover.init();
      shared.init(/*readers=*/1, /*other_warps=*/1);
    }
    __syncthreads();
    pdl_wait();

    if (warp >= Shared::consumer_warps) {
      if constexpr (Config::consumer_registers > 0) setmaxnreg_dec<Config::producer_registers>();
      produce<Config>(params, shared, warp - Shared::consumer_warps);
      if (warp == mma_warp) AttentionMmaWarp<Config>(shared, shared.handover).run();
    } else {
      if constexpr (Config::consumer_registers > 0) setmaxnreg_inc<Config::consumer_registers>();
      AttentionEpilogue<Config>::template fill_spare_rows<Shared::consumer_warps>(params);
      Sm100Attention(params, shared, warp).consume();
      tensor_fence_before_sync();
    }
    __syncthreads();
    if (warp == mma_warp) {
      tensor_fence_after_sync();
      tensor_free<1>(shared.handover.first_column, Config::tensor_columns);
    }
  }

 private:
  struct Shared : AttentionShared<Config> {
    TensorHandover<Config> handover;
  };
  static constexpr int mma_warp = Shared::consumer_warps + Shared::producer_warps;
  using Softmax = OnlineSoftmax<Config>;

  Sm100Attention(const Params& params, Shared& shared, int warp)
      : params_(params),
        queue_(shared),
        handover_(shared.handover),
        group_(warp / 4),
        lanes_(tensor_address(warp % 4 * 32, 0)),
        epilogues_{{params, 2 * warp}, {params, 2 * warp + 1}} {}

  void consume() {
    for (Interval blocks = queue_.blocks(); !blocks.empty(); blocks = queue_.blocks()) {
      const Work& work = queue_.work();
      Softmax softmax[2];
#pragma unroll 1
      for (int block = blocks.first; block < blocks.end; ++block)
        step(work, block, block == blocks.first, softmax);
      store(work, softmax);
      queue_.release(queue_.slot());
      queue_.advance();
    }
    for (const auto& epilogue : epilogues_) epilogue.finish();
  }

  u32 fragment(u32 columns, int half) const { return columns + lanes_ + tensor_address(16 * half, 0); }

  void step(const Work& work, int block, bool is_first, Softmax (&softmax)[2]) {
    typename Softmax::Scores s[2];
    handover_.s_full[group_].wait(phase_);
    tensor_fence_after_sync();
#pragma unroll
    for (int half = 0; half < 2; ++half) tensor_load(fragment(handover_.s(), half), s[half]);
    tensor_wait_for_loads();
    tensor_fence_before_sync();
    arrive_as_warp(handover_.s_empty);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      typename Softmax::Probabilities p;
      float rescale[2];
      const bool rescales = softmax_of_block(params_, work, block, epilogues_[half].first_row(), is_first,
                                             s[half], softmax[half], p, rescale);

      if (half == 0 && !is_first) wait_for_pv();
      tensor_store_pairs(fragment(handover_.p(group_), half), p);
      if (rescales && !is_first) rescale_o(half, rescale);
    }
    tensor_wait_for_stores();
    tensor_fence_before_sync();
    arrive_as_warp(handover_.p_full[group_]);
    phase_ ^= 1;
  }

  // Of the block before. P is then free, and O at rest.
  void wait_for_pv() const {
    handover_.pv_done[group_].wait(phase_ ^ 1);
    tensor_fence_after_sync();
  }

  void rescale_o(int half, const float (&rescale)[2]) const {
#pragma unroll 1
    for (int column = 0; column < Config::value_columns; column += 32) {
      float o[16];
      tensor_load(fragment(handover_.o(group_) + column, half), o);
      tensor_wait_for_loads();
#pragma unroll
      for (int i = 0; i < 16; ++i) o[i] *= rescale[i / 2 % 2];
      tensor_store(fragment(handover_.o(group_) + column, half), o);
    }
  }

  void store(const Work& work, const Softmax (&softmax)[2]) {
    wait_for_pv();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      typename AttentionEpilogue<Config>::Accumulator o;
      tensor_load(fragment(handover_.o(group_), half), o);
      tensor_wait_for_loads();
      epilogues_[half].store(work, softmax[half], o);
    }
  }

  const Params& params_;
  WorkReader<AttentionShared<Config>> queue_;
  TensorHandover<Config>& handover_;
  int group_;
  u32 lanes_;
  int phase_ = 0;  // of the warpgroup's next block
  AttentionEpilogue<Config> epilogues_[2];
};

}  // namespace kiln
