// Where elements lie, in swizzled shared memory and in accumulators. Compiles on the host too.
#pragma once

namespace kiln {

template <class T>
constexpr T divide_up(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// A box has rows of SwizzleBytes. Its 16-byte pieces are permuted by the index of their 128-byte line, so
// that a column of pieces falls on different banks.
template <int SwizzleBytes>
constexpr int swizzle(int row, int byte) {
  constexpr int pieces = SwizzleBytes / 16;
  const int line = row / (8 / pieces);
  return row * SwizzleBytes + (byte ^ (line & (pieces - 1)) * 16);
}

// A warp's accumulators cover 16 rows. Each lane holds pairs of neighbours in two rows, 8 apart.
constexpr int fragment_row(int lane, int index) { return lane / 4 + index / 2 % 2 * 8; }
constexpr int fragment_column(int lane, int index) { return lane % 4 * 2 + index / 4 * 8 + index % 2; }

}  // namespace kiln
