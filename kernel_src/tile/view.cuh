// Matrices in global memory, which ordinary loads and stores reach a strip at a time: a few neighbours in a
// row. A View is strided. A Lookup computes each address, for block scales and packed 4-bit data.
#pragma once

#include "ptx/convert.cuh"
#include "tile/layout.cuh"

namespace kiln {

template <int Width>
struct Strip {
  float& operator[](int i) { return values[i]; }
  float operator[](int i) const { return values[i]; }

  float values[Width];
};

// Strides that the graph fixes arrive as literals, so a broadcast or unit stride costs no arithmetic.
// `Vector` elements can move at once: columns are adjacent, and the address, the other strides and the
// number of columns are all multiples of it.
template <class Element, int Vector>
struct View {
  View moved(i64 elements) const { return {base + elements, row_stride, column_stride, rows, columns}; }
  // An f32 cannot hold every i32, so exact integers travel in strips as their bits.
  View<f32, Vector> as_bits() const {
    return {reinterpret_cast<f32*>(base), row_stride, column_stride, rows, columns};
  }

  // Reads past the edge repeat the edge. Their results are never stored, and loads without a condition can be
  // shared between rows and issued early.
  template <int Width>
  Strip<Width> load(int row, int column) const {
    constexpr int count = lesser(Width, Vector);
    Strip<Width> strip;
#pragma unroll
    for (int i = 0; i < Width; i += count) {
      const auto piece = *nearest<count>(row, column + i);
#pragma unroll
      for (int j = 0; j < count; ++j) strip[i + j] = widen(piece.element(j));
    }
    return strip;
  }

  // Writes past the edge are dropped.
  template <int Width>
  void store(int row, int column, const Strip<Width>& strip) const {
    constexpr int count = lesser(Width, Vector);
#pragma unroll
    for (int i = 0; i < Width; i += count) {
      const auto piece = Piece<count>::of(strip.values + i);
      if (row < rows && column + i < columns) *at<count>(row, column + i) = piece;
    }
  }

  // Starts to fetch a tile's cache lines, shared out over `Threads` threads. A tile of one row goes to L1.
  template <int Rows, int Columns, int Threads>
  void prefetch(int row, int column, int thread) const {
    constexpr int line = 128 / sizeof(Element);
    constexpr int lines = divide_up(Columns, line);
    if (column_stride != 1) return;
    for (int i = thread; i < (row_stride == 0 ? 1 : Rows) * lines; i += Threads) {
      const void* address =
          at<1>(min(row + i / lines, rows - 1), min(column + i % lines * line, columns - 1));
      if (row_stride == 0) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
      } else {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
      }
    }
  }

  // Elements that move in one instruction. Narrow ones are held in whole registers, two or four to each.
  template <int Count>
  struct alignas(Count * sizeof(Element)) Piece {
    static constexpr int per_word = 4 / sizeof(Element);
    static constexpr bool packed = per_word > 1 && Count >= per_word;

    Element element(int i) const {
      if constexpr (packed) {
        return {
            static_cast<decltype(Element::bits)>(data[i / per_word] >> i % per_word * 8 * sizeof(Element))};
      } else {
        return data[i];
      }
    }

    static Piece of(const float* x) {
      Piece piece;
#pragma unroll
      for (int i = 0; i < Count; i += packed ? per_word : 1) {
        if constexpr (!packed) {
          piece.data[i] = narrow<Element>(x[i]);
        } else if constexpr (per_word == 2) {
          piece.data[i / 2] = pack<Element>(x[i], x[i + 1]);
        } else {
          piece.data[i / 4] = pack<Element>(x[i], x[i + 1]) | pack<Element>(x[i + 2], x[i + 3]) << 16;
        }
      }
      return piece;
    }

    Choose<packed, u32, Element> data[packed ? Count / per_word : Count];
  };

  template <int Count>
  Piece<Count>* at(int row, int column) const {
    return reinterpret_cast<Piece<Count>*>(base + row * row_stride + column * column_stride);
  }

  template <int Count>
  Piece<Count>* nearest(int row, int column) const {
    return at<Count>(min(row, rows - 1), min(column, columns - Count));
  }

  Element* base;
  i64 row_stride;
  i64 column_stride;
  int rows;
  int columns;
};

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
