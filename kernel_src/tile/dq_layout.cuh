// Layouts of dQ's f32 accumulator in the workspace. They follow the MMA fragments that are added to it, so
// that a warp's atomics fill whole cache lines. Compiles on the host too.
#pragma once

namespace kiln {

// For scalar atomics. Each 16 columns by 8 queries hold one register of every lane, then the next.
template <int Queries>
struct DqByRegister {
  // The patch that is read in whole vectors.
  static constexpr int patch_queries = 8;
  static constexpr int patch_columns = 8;

  static constexpr int index(int query, int column) {
    const int lane = column % 8 * 4 + query % 8 / 2;
    const int accumulator = column % 16 / 8 * 2 + query % 2;
    return (column / 16 * (Queries / 8) + query / 8) * 128 + accumulator * 32 + lane;
  }
};

// For vector atomics. Each 16 columns by 8 queries hold the four registers of one lane, then the next.
template <int Queries>
struct DqByLane {
  static constexpr int patch_queries = 2;
  static constexpr int patch_columns = 16;

  static constexpr int index(int query, int column) {
    const int lane = column % 8 * 4 + query % 8 / 2;
    const int accumulator = column % 16 / 8 * 2 + query % 2;
    return (column / 16 * (Queries / 8) + query / 8) * 128 + lane * 4 + accumulator;
  }
};

}  // namespace kiln
