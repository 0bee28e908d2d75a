// Attention forward on Hopper: prefill and decoding, over dense, packed or paged keys.
//
// A math warpgroup owns 64 rows. It issues one block's scores and the previous block's values together, and
// then takes the softmax while the next warpgroup has its turn at the tensor cores. The stream of blocks runs
// on from tile to tile, so a tile's end costs only its store.
#pragma once

#include "attention/hopper_loaders.cuh"
#include "attention/hopper_products.cuh"
#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "tile/turns.cuh"

namespace kiln {

template <class Config>
class HopperAttention {
 public:
  using Params = typename Config::Params;
  using Shared = AttentionShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    if (threadIdx.x == 0) {
      prefetch_map(params.q);
      prefetch_map(params.k);
      prefetch_map(params.v);
      shared.init();
    }
    __syncthreads();
    wait_for_previous_kernel();

    const int warp = warp_index();
    if (warp >= Shared::math_warps) {
      if constexpr (Config::math_registers > 0) shrink_registers<Config::helper_registers>();
      help(params, shared, warp - Shared::math_warps);
    } else {
      if constexpr (Config::math_registers > 0) grow_registers<Config::math_registers>();
      HopperAttention(params, shared, warp).attend();
    }
  }

 private:
  static void help(const Params& params, Shared& shared, int helper) {
    if (helper == 0) {
      find_work<Config>(params, shared);
    } else if (helper == 1) {
      load_blocks<Config, true, Shared::fp8>(params, shared);
    } else if constexpr (Shared::fp8) {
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
    float factor[2];

    turns_.begin();
    products_.wait_for_keys();
    turns_.wait();
    products_.start_scores();
    turns_.pass();
    products_.template finish_scores<0>(is_last_block());
    cap_and_mask();
    weigh(true, factor);

    bool accumulate = false;
    OnlineSoftmax<Config> closed;
    int closed_slot;
    while (true) {
      const bool closes_tile = is_last_block();
      ++blocks_.first;
      if (closes_tile) {
        closed = softmax_;
        closed_slot = queue_.slot();
        queue_.advance();
        if (!open_tile()) break;
      }

      products_.wait_for_keys();
      turns_.wait();
      products_.start_scores();
      products_.start_values(accumulate);
      turns_.pass();
      products_.template finish_scores<1>(is_last_block());
      cap_and_mask();
      products_.finish_values();
      const bool rescales = weigh(closes_tile, factor);

      if (closes_tile) {
        store_tile(closed_slot, closed);
      } else if (rescales) {
#pragma unroll
        for (int i = 0; i < Config::value_columns / 2; ++i) products_.values[i] *= factor[i / 2 % 2];
      }
      accumulate = !closes_tile;
    }
    products_.start_values(accumulate);
    products_.finish_values();
    store_tile(closed_slot, closed);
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

  void cap_and_mask() {
    cap_scores<Config>(params_, scale_, products_.scores);
    if (!clear_blocks_.contains(blocks_.first))
      mask_scores<Config>(queue_.work(), blocks_.first, output_.first_row(), products_.scores);
  }

  bool weigh(bool opens_tile, float (&factor)[2]) {
    return softmax_.absorb(products_.scores, logit_scale<Config>(params_, scale_), opens_tile,
                           products_.weights, factor);
  }

  void store_tile(int slot, const OnlineSoftmax<Config>& softmax) {
    output_.store(shared_.work[slot], softmax, products_.values);
    queue_.release(slot);
  }

  const Params& params_;
  Shared& shared_;
  Turns<Config::groups> turns_;
  WorkReader<Shared> queue_;
  AttentionProducts<Config> products_;
  AttentionOutput<Config> output_;
  OnlineSoftmax<Config> softmax_;
  float scale_;
  Interval blocks_;  // from the current block to the tile's end
  Interval clear_blocks_;
};

}  // namespace kiln
