// Matrices whose elements are not simply stored: block scales, packed 4-bit data, and data times its scales.
// They are loaded as a View is. Compile-time divisors make the rendered index arithmetic cheap.
#pragma once

#include "tile/view.cuh"

namespace kiln {

// Where a scale lies within its 512 of the swizzled layout, which cover 128 lines by 4 blocks.
constexpr unsigned swizzled_scale(unsigned line, unsigned block) {
  return line % 32 * 16 + line % 128 / 32 * 4 + block % 4;
}

// Half a byte of an e2m1 tensor. The even element is the low one.
struct Nibble {
  e2m1 operator*() const { return {static_cast<u8>(base[index >> 1].bits >> (index & 1) * 4)}; }

  const e2m1* base;
  i64 index;
};

// `locate(row, column)` points to an element, and runs of `Run` columns share one.
template <int Run, class Locate>
struct Lookup {
  // Places past the edge repeat the edge.
  auto at(int row, int column) const { return locate(min(row, rows - 1), min(column, columns - 1)); }

  template <int Width>
  Strip<Width> load(int row, int column) const {
    Strip<Width> strip;
#pragma unroll
    for (int i = 0; i < Width; ++i) strip[i] = widen(*at(row, Run % Width == 0 ? column : column + i));
    return strip;
  }

  template <int Rows, int Columns, int Threads>
  void prefetch(int /*row*/, int /*column*/, int /*thread*/) const {}

  int rows;
  int columns;
  Locate locate;
};

template <int Run, class Locate>
Lookup<Run, Locate> lookup(int rows, int columns, Locate locate) {
  return {rows, columns, locate};
}

template <class Data, class Scales>
struct Scaled : Data {
  template <int Width>
  Strip<Width> load(int row, int column) const {
    Strip<Width> strip = Data::template load<Width>(row, column);
    const Strip<Width> factors = scales.template load<Width>(row, column);
#pragma unroll
    for (int i = 0; i < Width; ++i) strip[i] *= factors[i];
    return strip;
  }

  Scales scales;
};

template <class Data, class Scales>
Scaled<Data, Scales> scaled(const Data& data, const Scales& scales) {
  return {data, scales};
}

}  // namespace kiln
