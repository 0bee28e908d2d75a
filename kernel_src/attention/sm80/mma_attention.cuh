// Attention forward with mma.sync and cp.async, on any GPU from Ampere on: prefill and decoding, over dense,
// packed or paged keys, in 16 bits or FP8.
//
// A block takes one tile, and all of its warps both load and multiply. Several blocks share an SM where they
// fit, so that one's softmax runs under another's products.
#pragma once

#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "attention/sm80/forward_gemms.cuh"
#include "attention/sm80/forward_loads.cuh"

namespace kiln {

template <class Config>
class MmaAttention {
 public:
  using Params = typename Config::Params;
  using Shared = MmaAttentionShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    pdl_wait();
    const WorkFinder<Config> finder(params);
    for (unsigned index = blockIdx.x;; index += gridDim.x) {
      const Work work = finder[index];
      if (threadIdx.x == 0) shared.work = work;
      __syncthreads();
      if (work.queries.empty()) {
        // It still has its place among the maxima.
        for (int strip = 0; strip < strips; ++strip)
          AttentionOutput<Config>(params, strip_index(strip)).finish(index);
      } else {
        MmaAttention attention(params, shared, work);
        attention.attend(work);
        attention.store(index);
      }
      // Only a cap on SMs leaves fewer blocks than tiles.
      if (!Config::is_capped || index + gridDim.x >= finder.order().count()) break;
      __syncthreads();
    }
  }

 private:
  static constexpr int strips = Config::strips;
  static constexpr int stages = Config::stages;

  MmaAttention(const Params& params, Shared& shared, const Work& work)
      : params_(params),
        shared_(shared),
        keys_(params, work),
        values_(params, work),
        products_(shared, threadIdx.x / 32) {
    scale_ = Config::score_scale(params);
  }

  void attend(const Work& work) {
    const Interval& blocks = shared_.work.blocks;
    load_queries<Config>(params_, shared_, work);
    cp_async_commit();
    if constexpr (stages == 1) {
      load_keys(blocks.first, 0);
      cp_async_commit();
    }
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) load_both(blocks.first + stage, blocks.end, stage);
    if constexpr (Config::holds_queries) {
      await<greater(stages - 1, 1)>();
      products_.hold_queries();
    }

    int stage = 0;
    int block = blocks.first;
#pragma unroll 1
    do {
      // With one stage, V loads under the scores and the next K under the values. More stages save a barrier.
      await<greater(stages - 2, 0)>();
      if constexpr (stages == 1) {
        load_values(block, 0);
        cp_async_commit();
      } else {
        load_both(block + stages - 1, blocks.end, stage == 0 ? stages - 1 : stage - 1);
      }
      products_.take_scores(stage);
      weigh_scores(block, block == blocks.first);
      if constexpr (stages == 1) {
        await<0>();
        if (block + 1 < blocks.end) load_keys(block + 1, 0);
        cp_async_commit();
      }
      products_.add_values(stage);
      stage = stage == stages - 1 ? 0 : stage + 1;
    } while (++block < blocks.end);
    pdl_launch_dependents();
  }

  void store(unsigned tile) {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      AttentionOutput<Config> output(params_, strip_index(strip));
      output.store(shared_.work, softmax_[strip], products_.values[strip]);
      output.finish(tile);
    }
  }

  void load_keys(int block, int stage) { keys_.load(shared_.work, block, shared_.keys[stage]); }
  void load_values(int block, int stage) { values_.load(shared_.work, block, shared_.values[stage]); }

  void load_both(int block, int end, int stage) {
    if (block < end) {
      load_keys(block, stage);
      load_values(block, stage);
    }
    cp_async_commit();
  }

  // Its barrier also says that every warp has finished with the tiles that it read before.
  template <int Pending>
  static void await() {
    cp_async_wait<Pending>();
    __syncthreads();
  }

  void weigh_scores(int block, bool is_first) {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) cap_scores<Config>(params_, scale_, products_.scores[strip]);
    if (!shared_.work.clear_blocks.contains(block)) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip)
        mask_scores<Config>(shared_.work, block, 16 * strip_index(strip), products_.scores[strip]);
    }
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      float factor[2];
      if (!softmax_[strip].absorb(products_.scores[strip], logit_scale<Config>(params_, scale_), is_first,
                                  products_.weights[strip], factor))
        continue;
#pragma unroll
      for (int i = 0; i < Config::value_columns / 2; ++i) products_.values[strip][i] *= factor[i / 2 % 2];
    }
  }

  static int strip_index(int strip) { return threadIdx.x / 32 * strips + strip; }

  const Params& params_;
  Shared& shared_;
  BlockStream<Config, false> keys_;
  BlockStream<Config, true> values_;
  MmaAttentionProducts<Config> products_;
  OnlineSoftmax<Config> softmax_[strips];
  float scale_;
};

}  // namespace kiln
