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
    cursor_.wait_until_empty(shared_.queue);
    if (lane_index() == 0) shared_.work[cursor_.stage] = entry;
    cursor_.publish_as_warp(shared_.queue);
    cursor_.advance();
  }

 private:
  Shared& shared_;
  PipelineState<Shared::queue_slots> cursor_;
};

// A warp's way through the queue.
template <class Shared>
class WorkReader {
 public:
  explicit WorkReader(Shared& shared) : shared_(shared) {}

  // Waits for the current entry.
  Interval blocks() const {
    cursor_.wait_until_full(shared_.queue);
    return {uniform(work().blocks.first), uniform(work().blocks.end)};
  }
  const auto& work() const { return shared_.work[cursor_.stage]; }
  int slot() const { return cursor_.stage; }

  // An entry can be read until it is released, which may come after moving on.
  void advance() { cursor_.advance(); }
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
  PipelineState<Shared::queue_slots> cursor_;
};

}  // namespace kiln
