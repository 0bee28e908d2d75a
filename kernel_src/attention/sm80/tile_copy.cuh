// Copies rows of any alignment and strides to a tile in shared memory. Rows that a sequence does not have
// become zeros and are not read: P = 0 would not cancel a NaN among them.
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"

namespace kiln {

// Neighbouring threads take the 16-byte pieces of one row of a box, and each has a row in every pass.
// `Vector` elements can move at once.
template <class Element, class Destination, int Threads, int HeadSize, int Vector>
struct TileCopy {
  using Tile = Destination;
  static constexpr int piece_columns = 16 / sizeof(Element);
  static constexpr int across = Tile::box_columns / piece_columns;
  static constexpr int down = Threads / across;
  static constexpr int passes = Tile::rows / down;
  static_assert(Tile::rows % down == 0 && down % 8 == 0);

  static int first_row() { return threadIdx.x / across; }
  static int first_column() { return threadIdx.x % across * piece_columns; }
  static const Element* moved(const Element* start, int columns, i64 column_stride) {
    return start + (Vector > 1 ? columns : columns * column_stride);
  }

  struct Source {
    const Element* piece;  // at this thread's first column
    bool is_live;
  };

  // Calls source_of(pass) for each pass in turn.
  template <class SourceOf>
  static void start(Tile& tile, i64 column_stride, SourceOf source_of) {
    const u32 first = tile.address(first_row(), first_column());
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const Source source = source_of(pass);
#pragma unroll
      for (int column = 0; column < HeadSize; column += Tile::box_columns) {
        const bool is_in_head = column + Tile::box_columns <= HeadSize || column + first_column() < HeadSize;
        copy_piece(first + 16 * Tile::step_to(pass * down, column),
                   moved(source.piece, column, column_stride), column_stride, source.is_live && is_in_head);
      }
    }
  }

 private:
  static void copy_piece(u32 destination, const Element* source, i64 column_stride, bool copies) {
    constexpr int bytes = Vector * sizeof(Element);
    if constexpr (bytes >= 4) {
#pragma unroll
      for (int i = 0; i < 16 / bytes; ++i)
        cp_async_padded<bytes>(destination + i * bytes, source + i * Vector, copies ? bytes : 0);
    } else {
      // Too narrow for cp.async. Unrolled further, the loads would take the GEMMs' registers.
#pragma unroll 4
      for (int i = 0; i < piece_columns; ++i, source += column_stride)
        store_shared_low<sizeof(Element)>(destination + i * sizeof(Element), copies ? source->bits : 0);
    }
  }
};

}  // namespace kiln
