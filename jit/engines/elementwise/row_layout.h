// How the row kernel shares rows among threads, blocks and clusters.
#pragma once

#include "jit/engines/elementwise/knobs.h"

namespace kiln {

inline constexpr int most_row_elements = 32;  // that a thread holds, where the choice is free

// What the layout depends on.
struct RowWork {
  std::int64_t columns;
  int least_across;  // lanes that share a block of scales
  int passes, inputs, column_sums;
  bool is_heavy;         // many values are live for each element
  bool has_wide_inputs;  // of 4 bytes
  bool can_cluster;
};

// The threads that fit an SM, by an estimate of their registers, if each keeps so many strips of every input
// and column sum.
int persistent_threads(const RowWork& work, int strips, int width);

// The blocks that share an SM.
int resident_row_blocks(const RowWork& work, const RowKnobs& knobs);

// Fills in the knobs that are left to the engine, but for the width.
void derive_layout(const RowWork& work, RowKnobs& knobs);

}  // namespace kiln
