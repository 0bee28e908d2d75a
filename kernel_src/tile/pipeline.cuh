// The ring of shared-memory stages between a loader and the warpgroups that multiply.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"

namespace kiln {

template <int Stages>
struct Pipeline {
  void init(int writers, int readers) {
#pragma unroll
    for (int slot = 0; slot < Stages; ++slot) {
      full[slot].init(writers);
      empty[slot].init(readers);
    }
  }

  Barrier full[Stages];
  Barrier empty[Stages];
};

inline void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  barrier.arrive_if(lane_index() == 0);
}

// A place in the ring. It runs on from tile to tile, and the parity of its lap names the barriers' phase.
template <int Stages>
struct PipelineState {
  void advance() {
    if (++slot == Stages) {
      slot = 0;
      phase ^= 1;
    }
  }

  PipelineState next() const {
    PipelineState moved = *this;
    moved.advance();
    return moved;
  }

  void skip(u32 count) {
    phase ^= (slot + count) / Stages & 1;
    slot = (slot + count) % Stages;
  }

  void wait_until_full(const Pipeline<Stages>& ring) const { ring.full[slot].wait(phase); }
  // Asked by a whole warp.
  bool is_full(const Pipeline<Stages>& ring) const {
    return __all_sync(whole_warp, ring.full[slot].has_ended(phase));
  }
  // On the first lap every stage is empty.
  void wait_until_empty(const Pipeline<Stages>& ring) const { ring.empty[slot].wait(phase ^ 1); }

  // A whole warp counts as one reader or writer.
  void release_as_warp(Pipeline<Stages>& ring) const { arrive_as_warp(ring.empty[slot]); }
  void publish_as_warp(Pipeline<Stages>& ring) const { arrive_as_warp(ring.full[slot]); }

  int slot = 0;
  int phase = 0;
};

// For a warpgroup that has waited for the products that read a stage. One thread speaks for it, and all move
// on.
template <int Stages>
void release(Pipeline<Stages>& ring, PipelineState<Stages>& stage) {
  ring.empty[stage.slot].arrive_if(threadIdx.x % warpgroup_threads == 0);
  stage.advance();
}

}  // namespace kiln
