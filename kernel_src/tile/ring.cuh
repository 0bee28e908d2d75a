// The ring of shared-memory stages between a loader and the warpgroups that multiply.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"

namespace kiln {

template <int Stages>
struct Ring {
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
struct RingCursor {
  void advance() {
    if (++slot == Stages) {
      slot = 0;
      lap ^= 1;
    }
  }

  RingCursor next() const {
    RingCursor moved = *this;
    moved.advance();
    return moved;
  }

  void skip(u32 count) {
    lap ^= (slot + count) / Stages & 1;
    slot = (slot + count) % Stages;
  }

  void wait_until_full(const Ring<Stages>& ring) const { ring.full[slot].wait(lap); }
  // Asked by a whole warp.
  bool is_full(const Ring<Stages>& ring) const {
    return __all_sync(whole_warp, ring.full[slot].has_ended(lap));
  }
  // On the first lap every stage is empty.
  void wait_until_empty(const Ring<Stages>& ring) const { ring.empty[slot].wait(lap ^ 1); }

  // A whole warp counts as one reader or writer.
  void release_as_warp(Ring<Stages>& ring) const { arrive_as_warp(ring.empty[slot]); }
  void publish_as_warp(Ring<Stages>& ring) const { arrive_as_warp(ring.full[slot]); }

  int slot = 0;
  int lap = 0;
};

// For a warpgroup that has waited for the products that read a stage. One thread speaks for it, and all move
// on.
template <int Stages>
void release(Ring<Stages>& ring, RingCursor<Stages>& stage) {
  ring.empty[stage.slot].arrive_if(threadIdx.x % warpgroup_threads == 0);
  stage.advance();
}

}  // namespace kiln
