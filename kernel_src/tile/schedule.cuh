// The order in which blocks take the tiles of a batch of matrices. Compiles on the host too.
#pragma once

#include "tile/layout.cuh"

namespace kiln {

// The part of a product that a tile belongs to: all of it, or a group.
struct Bounds {
  int row_end;   // rows from here on are not the tile's to store
  int live_end;  // rows from here on are of no group, and the epilogue takes their product as 0
  int depth_begin;
  int depth_end;
  bool is_side_by_side;  // as in PairSchedule
};

// An element of a batch of matrices.
template <int BatchAxes>
struct Position {
  constexpr Position moved(int rows, int columns) const {
    Position other = *this;
    other.row += rows;
    other.column += columns;
    return other;
  }

  int row;
  int column;
  int batch[BatchAxes + 1];  // outermost first; the spare one avoids an empty array
  Bounds bounds;
};

// Tiles are numbered down the columns of a band of tile rows, so that those in flight together share their
// operands in L2. Each column starts one row further down, or else some blocks would get all of the last
// rows, which may be little work. The engine limits the count to 31 bits.
template <int TileRows, int TileColumns, int BatchAxes>
class TileSchedule {
 public:
  constexpr TileSchedule(const Position<BatchAxes>& extents, int band)
      : extents_(extents),
        down_(divide_up<unsigned>(extents.row, TileRows)),
        across_(divide_up<unsigned>(extents.column, TileColumns)),
        band_(lesser<unsigned>(band, down_)) {}

  constexpr unsigned count() const {
    unsigned tiles = down_ * across_;
    for (int axis = 0; axis < BatchAxes; ++axis) tiles *= extents_.batch[axis];
    return tiles;
  }

  constexpr bool reaches(unsigned index) const { return index < count(); }

  // The tile's first element.
  constexpr Position<BatchAxes> operator[](unsigned index) const {
    Position<BatchAxes> origin{};
    origin.bounds = extents_.bounds;
    if constexpr (BatchAxes > 0) {
      unsigned matrix = index / (down_ * across_);
      index -= matrix * down_ * across_;
      for (int axis = BatchAxes - 1; axis > 0; --axis) {
        origin.batch[axis] = matrix % extents_.batch[axis];
        matrix /= extents_.batch[axis];
      }
      origin.batch[0] = matrix;
    }
    const unsigned band_top = index / (band_ * across_) * band_;
    const unsigned height = lesser(band_, down_ - band_top);
    const unsigned in_band = index - band_top * across_;
    const unsigned column = in_band / height;
    origin.row = (band_top + (in_band + column) % height) * TileRows;
    origin.column = column * TileColumns;
    return origin;
  }

 private:
  Position<BatchAxes> extents_;
  unsigned down_;
  unsigned across_;
  unsigned band_;
};

}  // namespace kiln
