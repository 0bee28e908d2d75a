// Attention forward on Hopper: prefill and decoding, over dense, packed or paged keys.
//
// A math warpgroup owns 64 rows. It issues one block's scores and the previous block's values together, and
// then takes the softmax while the next warpgroup has its turn at the tensor cores. With Config::overlaps it
// has a second set of weights, and so can start the softmax while its own values are still being multiplied.
// The stream of blocks runs on from tile to tile, so a tile's end costs only its store.
#pragma once

#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/forward_gemms.cuh"
#include "attention/sm90/forward_producer.cuh"
#include "tile/pingpong.cuh"

namespace kiln {

template <class Config>
class HopperAttention {
 public:
  using Params = typename Config::Params;
  using Shared = AttentionShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.init();
    }
    __syncthreads();
    pdl_wait();

    const int warp = warp_index();
    if (warp >= Shared::math_warps) {
      if constexpr (Config::math_registers > 0) setmaxnreg_dec<Config::helper_registers>();
      help(params, shared, warp - Shared::math_warps);
    } else {
      if constexpr (Config::math_registers > 0) setmaxnreg_inc<Config::math_registers>();
      HopperAttention(params, shared, warp).attend();
    }
  }

 private:
  using Weights = typename OnlineSoftmax<Config>::Weights;

  static void help(const Params& params, Shared& shared, int helper) {
    if (helper == 0) {
      find_work<Config>(params, shared);
    } else if (helper == 1) {
      load_blocks<Config, true, Config::widens>(params, shared);
    } else if constexpr (Config::widens) {
      widen_values<Config>(shared, helper - 2);
    } else if (helper == 2) {
      load_blocks<Config, false, true>(params, shared);
    }
  }

  HopperAttention(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        turns_(warp / 4),
        queue_(shared),
        products_(shared, warp / 4),
        output_(params, warp) {
    scale_ = Config::score_scale(params);
  }

  void attend() {
    if (open_tile()) stream_blocks();
    output_.finish();
  }

  void stream_blocks() {
    Weights weights;
    float factor[2];

    turns_.begin();
    products_.wait_for_keys();
    turns_.wait();
    products_.start_scores();
    turns_.pass();
    products_.template finish_scores<0>(is_last_block());
    cap_and_mask<false>();
    weigh(true, weights, factor);

    bool accumulate = false;
    OnlineSoftmax<Config> closed;
    int closed_slot;
    while (true) {
      if constexpr (Config::overlaps) take_plain_blocks(weights, accumulate);
      const bool closes_tile = is_last_block();
      ++blocks_.first;
      if (closes_tile) {
        closed = softmax_;
        closed_slot = queue_.slot();
        queue_.advance();
        if (!open_tile()) break;
      }

      Weights next;
      const bool rescales = step<false>(weights, accumulate, closes_tile, next, factor);
      if (closes_tile) {
        store_tile(closed_slot, closed);
      } else if (rescales) {
        products_.rescale_values(factor);
      }
#pragma unroll
      for (int i = 0; i < Config::tile_n / 4; ++i) weights[i] = next[i];
      accumulate = !closes_tile;
    }
    products_.start_values(weights, accumulate);
    products_.finish_values(weights);
    store_tile(closed_slot, closed);
  }

  // A plain block needs no mask, and neither opens nor ends a tile. They go in pairs, so that the two sets of
  // weights exchange their roles and are not copied.
  void take_plain_blocks(Weights& weights, bool& accumulate) {
    if (blocks_.first + 1 < clear_blocks_.first) return;
    const int end = min(clear_blocks_.end, blocks_.end - 1);
#pragma unroll 1
    for (; blocks_.first + 2 < end; blocks_.first += 2) {
      Weights other;
      float factor[2];
      if (step<true>(weights, accumulate, false, other, factor)) products_.rescale_values(factor);
      if (step<true>(other, true, false, weights, factor)) products_.rescale_values(factor);
      accumulate = true;
    }
  }

  // Multiplies the previous block's `weights` by its values, and finds this block's. Returns as weigh().
  template <bool IsPlain>
  bool step(Weights& weights, bool accumulate, bool opens_tile, Weights& next, float (&factor)[2]) {
    products_.wait_for_keys();
    turns_.wait();
    products_.start_scores();
    products_.start_values(weights, accumulate);
    turns_.pass();
    products_.template finish_scores<1>(!IsPlain && is_last_block());
    cap_and_mask<IsPlain>();
    if constexpr (!Config::overlaps) products_.finish_values(weights);
    const bool rescales = weigh(opens_tile, next, factor);
    if constexpr (Config::overlaps) {
      fence_operand(next);
      products_.finish_values(weights);
    }
    return rescales;
  }

  bool open_tile() {
    blocks_ = queue_.blocks();
    if (blocks_.empty()) return false;
    clear_blocks_ = {uniform(queue_.work().clear_blocks.first), uniform(queue_.work().clear_blocks.end)};
    softmax_ = {};
    products_.wait_for_queries();
    return true;
  }

  bool is_last_block() const { return blocks_.first + 1 == blocks_.end; }

  template <bool IsPlain>
  void cap_and_mask() {
    cap_scores<Config>(params_, scale_, products_.scores);
    if (!IsPlain && !clear_blocks_.contains(blocks_.first))
      mask_scores<Config>(queue_.work(), blocks_.first, output_.first_row(), products_.scores);
  }

  // Returns whether the values so far must be multiplied by `factor`.
  bool weigh(bool opens_tile, Weights& weights, float (&factor)[2]) {
    return softmax_.absorb(products_.scores, logit_scale<Config>(params_, scale_), opens_tile, weights,
                           factor);
  }

  void store_tile(int slot, const OnlineSoftmax<Config>& softmax) {
    output_.store(shared_.work[slot], softmax, products_.values);
    queue_.release(slot);
  }

  const Params& params_;
  Shared& shared_;
  PingPongBarrier<Config::groups> turns_;
  WorkReader<Shared> queue_;
  AttentionProducts<Config> products_;
  AttentionOutput<Config> output_;
  OnlineSoftmax<Config> softmax_;
  float scale_;
  Interval blocks_;  // from the current block to the tile's end
  Interval clear_blocks_;
};

}  // namespace kiln
