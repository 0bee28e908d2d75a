// The pipeline of shared-memory stages between a producer and its consumers: a full and an empty mbarrier
// for each stage.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"

namespace kiln {

template <int Stages>
struct Pipeline {
  void init(int producers, int consumers) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
  }

  Mbarrier full[Stages];
  Mbarrier empty[Stages];
};

inline void arrive_as_warp(Mbarrier& barrier) {
  __syncwarp();
  barrier.arrive_if(lane_index() == 0);
}

// A position in the pipeline, kept from tile to tile. The phase flips each time the stage wraps around.
template <int Stages>
struct PipelineState {
  void advance() {
    if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  PipelineState next() const {
    PipelineState moved = *this;
    moved.advance();
    return moved;
  }

  void skip(u32 count) {
    phase ^= (stage + count) / Stages & 1;
    stage = (stage + count) % Stages;
  }

  void wait_until_full(const Pipeline<Stages>& pipeline) const { pipeline.full[stage].wait(phase); }
  // Called by a whole warp.
  bool is_full(const Pipeline<Stages>& pipeline) const {
    return __all_sync(full_mask, pipeline.full[stage].test_wait(phase));
  }
  // In the first phase every stage is empty.
  void wait_until_empty(const Pipeline<Stages>& pipeline) const { pipeline.empty[stage].wait(phase ^ 1); }

  // Waits until every stage that was filled has been released.
  void drain(const Pipeline<Stages>& pipeline) {
    for (int i = 0; i < Stages; ++i) {
      wait_until_empty(pipeline);
      advance();
    }
  }

  // A whole warp counts as one consumer or producer.
  void release_as_warp(Pipeline<Stages>& pipeline) const { arrive_as_warp(pipeline.empty[stage]); }
  void publish_as_warp(Pipeline<Stages>& pipeline) const { arrive_as_warp(pipeline.full[stage]); }

  int stage = 0;
  int phase = 0;
};

// For a warpgroup whose wgmma have finished reading a stage. One thread arrives for it, and all advance.
template <int Stages>
void release(Pipeline<Stages>& pipeline, PipelineState<Stages>& state) {
  pipeline.empty[state.stage].arrive_if(threadIdx.x % warpgroup_threads == 0);
  state.advance();
}

}  // namespace kiln
