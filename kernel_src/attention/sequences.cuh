// Finds packed sequences. Offsets are the caller's data, so they are clamped: wrong ones give wrong results,
// but never an access outside the tensors.
#pragma once

#include "ptx/thread.cuh"
#include "tile/attention_order.cuh"
#include "tile/mask.cuh"

namespace kiln {

// A row of a tensor like q. Each index is 0 where the tensor lacks that axis.
struct RowIndex {
  int split, batch, token, head;
};

inline int clamp(int value, int least, int most) { return min(max(value, least), most); }

inline Interval tokens_of(const int* offsets, int sequence, int tokens) {
  const int first = clamp(offsets[sequence], 0, tokens);
  return {first, clamp(offsets[sequence + 1], first, tokens)};
}

// The last sequence that starts at or before `tile`. A whole warp narrows the search 32-fold in each round.
template <int TileTokens>
int sequence_of(int tile, const int* offsets, int sequences, int tokens) {
  int first = 0;
  for (int count = sequences; count > 1;) {
    const int step = divide_up(count, 32);
    const int probe = first + lane_index() * step;
    const bool starts_before = lane_index() * step < count &&
                               first_packed_tile(probe, clamp(offsets[probe], 0, tokens), TileTokens) <= tile;
    const int passed = (31 - __clz(__ballot_sync(full_mask, starts_before) | 1)) * step;
    first += passed;
    count = min(step, count - passed);
  }
  return first;
}

}  // namespace kiln
