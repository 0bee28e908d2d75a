// The tile scheduler of one group of rows, for clusters of two blocks. Compiles on the host too.
#pragma once

#include "tile/schedule.cuh"

namespace kiln {

// A pair's blocks take half of a tile's rows each, and share its columns. But last rows that one block can
// hold would leave the other idle, so there the pair takes two tiles side by side, one for each block. Such
// a place comes next to the other tiles of its two columns, which need the same weights from L2.
template <int TileRows, int TileColumns>
class PairSchedule {
 public:
  constexpr PairSchedule(const Position<0>& extents, int raster_group)
      : tiles_m_((static_cast<unsigned>(extents.row) + TileRows / 2 - 1) / TileRows),
        tiles_n_(divide_up<unsigned>(extents.column, TileColumns)),
        has_rest_(tiles_m_ * TileRows < static_cast<unsigned>(extents.row)),
        last_rows_(has_rest_ ? tiles_m_ % raster_group : 0),
        rasterized_({static_cast<int>(tiles_m_ - last_rows_) * TileRows, extents.column}, raster_group) {}

  constexpr unsigned count() const { return tiles_m_ * tiles_n_ + (has_rest_ ? divide_up(tiles_n_, 2) : 0); }

  constexpr Position<0> operator[](unsigned index) const {
    if (index < rasterized_.count()) return rasterized_[index];
    index -= rasterized_.count();
    const unsigned places = 1 + 2 * last_rows_;  // in two columns
    const unsigned left = index / places * 2, place = index % places;
    const bool is_second = place > last_rows_;
    Position<0> origin{};
    origin.row = (tiles_m_ - place + (is_second ? last_rows_ : 0)) * TileRows;
    origin.column = (left + (is_second ? 1 : 0)) * TileColumns;
    origin.bounds.is_side_by_side = place == 0;
    return origin;
  }

 private:
  unsigned tiles_m_;  // tiles with rows for both blocks
  unsigned tiles_n_;
  bool has_rest_;
  unsigned last_rows_;  // tile rows of the last raster group, which are walked with the remainder
  TileSchedule<TileRows, TileColumns, 0> rasterized_;
};

}  // namespace kiln
