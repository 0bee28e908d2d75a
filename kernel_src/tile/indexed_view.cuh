// Views of a concat, and of a gather or a scatter. In both, runs of `Run` columns lie together.
#pragma once

#include "tile/view.cuh"

namespace kiln {

// Fills a strip from load(piece, column), for each run in it.
template <int Width, int Run, class Load>
Strip<Width> load_in_runs(int column, Load load) {
  constexpr int count = lesser(Width, Run);
  Strip<Width> strip;
#pragma unroll
  for (int i = 0; i < Width; i += count) {
    Strip<count> piece;
    load(piece, column + i);
#pragma unroll
    for (int j = 0; j < count; ++j) strip[i + j] = piece[j];
  }
  return strip;
}

// Both parts have the extents of the whole, and each is read only where it has the element.
template <int Run, class First, class Second, class IsSecond>
struct Joined {
  auto as_bits() const {
    return Joined<Run, decltype(first.as_bits()), decltype(second.as_bits()), IsSecond>{
        first.as_bits(), second.as_bits(), is_second, rows, columns};
  }

  template <int Width>
  Strip<Width> load(int row, int column) const {
    return load_in_runs<Width, Run>(column, [&]<int Count>(Strip<Count>& piece, int at) {
      piece = is_second(min(row, rows - 1), min(at, columns - 1)) ? second.template load<Count>(row, at)
                                                                  : first.template load<Count>(row, at);
    });
  }

  template <int Rows, int Columns, int Threads>
  void prefetch(int /*row*/, int /*column*/, int /*thread*/) const {}

  First first;
  Second second;
  IsSecond is_second;
  int rows, columns;
};

template <int Run, class First, class Second, class IsSecond>
Joined<Run, First, Second, IsSecond> joined(const First& first, const Second& second, IsSecond is_second) {
  return {first, second, is_second, first.rows, first.columns};
}

// An index outside the axis reads or writes nothing, and gives `missing`.
template <int Run, class Data, class Indices>
struct Gathered {
  auto as_bits() const {
    return Gathered<Run, decltype(data.as_bits()), Indices>{data.as_bits(), indices, extent, stride,
                                                            __int_as_float(-1)};
  }

  template <int Width>
  Strip<Width> load(int row, int column) const {
    return load_in_runs<Width, Run>(column, [&]<int Count>(Strip<Count>& piece, int at) {
      const u32 index = index_at(row, at);
#pragma unroll
      for (int i = 0; i < Count; ++i) piece[i] = missing;
      if (index < extent) piece = data.moved(index * stride).template load<Count>(row, at);
    });
  }

  template <int Width>
  void store(int row, int column, const Strip<Width>& strip) const {
    constexpr int count = lesser(Width, Run);
#pragma unroll
    for (int i = 0; i < Width; i += count) {
      Strip<count> piece;
#pragma unroll
      for (int j = 0; j < count; ++j) piece[j] = strip[i + j];
      const u32 index = index_at(row, column + i);
      if (index < extent) data.moved(index * stride).store(row, column + i, piece);
    }
  }

  u32 index_at(int row, int column) const {
    return __float_as_uint(indices.as_bits().template load<1>(row, column)[0]);
  }

  template <int Rows, int Columns, int Threads>
  void prefetch(int /*row*/, int /*column*/, int /*thread*/) const {}

  Data data;
  Indices indices;
  u32 extent;
  i64 stride;
  float missing;
};

template <int Run, class Data, class Indices>
Gathered<Run, Data, Indices> gathered(const Data& data, const Indices& indices, u32 extent, i64 stride,
                                      float missing) {
  return {data, indices, extent, stride, missing};
}

}  // namespace kiln
