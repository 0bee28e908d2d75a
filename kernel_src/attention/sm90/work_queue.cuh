// The queue in shared memory through which one warp tells the others which tiles their block takes. It ends
// with an entry that has no blocks.
#pragma once

#include "tile/mask.cuh"
#include "tile/pipeline.cuh"

namespace kiln {

template <class Shared>
class WorkWriter {
 public:
  explicit WorkWriter(Shared& shared) : shared_(shared) {}

  template <class Entry>
  void push(const Entry& entry) {
    state_.wait_until_empty(shared_.queue);
    if (lane_index() == 0) shared_.work[state_.stage] = entry;
    state_.publish_as_warp(shared_.queue);
    state_.advance();
  }

 private:
  Shared& shared_;
  PipelineState<Shared::queue_slots> state_;
};

// One warp's position in the queue.
template <class Shared>
class WorkReader {
 public:
  explicit WorkReader(Shared& shared) : shared_(shared) {}

  // Waits for the current entry.
  Interval blocks() const {
    state_.wait_until_full(shared_.queue);
    return {uniform(work().blocks.first), uniform(work().blocks.end)};
  }
  const auto& work() const { return shared_.work[state_.stage]; }
  int slot() const { return state_.stage; }

  // An entry can be read until it is released, which may come after moving on.
  void advance() { state_.advance(); }
  void release(int slot) const { arrive_as_warp(shared_.queue.empty[slot]); }

  template <class Visit>
  void for_each_block(Visit visit) {
    for (Interval range = blocks(); !range.empty(); range = blocks()) {
#pragma unroll 1
      for (int block = range.first; block < range.end; ++block) visit(work(), block);
      release(slot());
      advance();
    }
  }

 private:
  Shared& shared_;
  PipelineState<Shared::queue_slots> state_;
};

}  // namespace kiln
