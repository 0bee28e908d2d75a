// The tile scheduler: the order in which blocks take the tiles of a batch of matrices. Compiles on the host
// too.
#pragma once

#include "tile/layout.cuh"

namespace kiln {

// The part of a GEMM that a tile belongs to: all of it, or a group.
struct Bounds {
  int row_end;   // rows from here on are not the tile's to store
  int live_end;  // rows from here on are of no group, and the epilogue takes their accumulators as 0
  int k_begin;
  int k_end;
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

// Grouped rasterization: tiles are numbered down the columns of a raster group of tile rows, so that those in
// flight together share their operands in L2. Each column starts one row further down, or else some blocks
// would get all of the last rows, which may be little work. The engine limits the count to 31 bits.
template <int TileRows, int TileColumns, int BatchAxes>
class TileSchedule {
 public:
  constexpr TileSchedule(const Position<BatchAxes>& extents, int raster_group)
      : extents_(extents),
        tiles_m_(divide_up<unsigned>(extents.row, TileRows)),
        tiles_n_(divide_up<unsigned>(extents.column, TileColumns)),
        raster_group_(lesser<unsigned>(raster_group, tiles_m_)) {}

  constexpr unsigned count() const {
    unsigned tiles = tiles_m_ * tiles_n_;
    for (int axis = 0; axis < BatchAxes; ++axis) tiles *= extents_.batch[axis];
    return tiles;
  }

  constexpr bool reaches(unsigned index) const { return index < count(); }

  // The tile's first element.
  constexpr Position<BatchAxes> operator[](unsigned index) const {
    Position<BatchAxes> origin{};
    origin.bounds = extents_.bounds;
    if constexpr (BatchAxes > 0) {
      unsigned matrix = index / (tiles_m_ * tiles_n_);
      index -= matrix * tiles_m_ * tiles_n_;
      for (int axis = BatchAxes - 1; axis > 0; --axis) {
        origin.batch[axis] = matrix % extents_.batch[axis];
        matrix /= extents_.batch[axis];
      }
      origin.batch[0] = matrix;
    }
    const unsigned top = index / (raster_group_ * tiles_n_) * raster_group_;
    const unsigned height = lesser(raster_group_, tiles_m_ - top);
    const unsigned in_group = index - top * tiles_n_;
    const unsigned column = in_group / height;
    origin.row = (top + (in_group + column) % height) * TileRows;
    origin.column = column * TileColumns;
    return origin;
  }

 private:
  Position<BatchAxes> extents_;
  unsigned tiles_m_;
  unsigned tiles_n_;
  unsigned raster_group_;
};

}  // namespace kiln
