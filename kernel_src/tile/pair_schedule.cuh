// The order in which pairs of blocks take the tiles of one group of rows. Compiles on the host too.
#pragma once

#include "tile/schedule.cuh"

namespace kiln {

// A pair's blocks take half of a tile's rows each, and share its columns. But last rows that one block can
// hold would leave the other idle, so there the pair takes two tiles side by side, one for each block. Such
// a place comes next to the other tiles of its two columns, which need the same weights from L2.
template <int TileRows, int TileColumns>
class PairSchedule {
 public:
  constexpr PairSchedule(const Position<0>& extents, int band)
      : down_((static_cast<unsigned>(extents.row) + TileRows / 2 - 1) / TileRows),
        across_(divide_up<unsigned>(extents.column, TileColumns)),
        has_rest_(down_ * TileRows < static_cast<unsigned>(extents.row)),
        last_band_(has_rest_ ? down_ % band : 0),
        bands_({static_cast<int>(down_ - last_band_) * TileRows, extents.column}, band) {}

  constexpr unsigned count() const { return down_ * across_ + (has_rest_ ? divide_up(across_, 2) : 0); }

  constexpr Position<0> operator[](unsigned index) const {
    if (index < bands_.count()) return bands_[index];
    index -= bands_.count();
    const unsigned places = 1 + 2 * last_band_;  // in two columns
    const unsigned left = index / places * 2, place = index % places;
    const bool is_second = place > last_band_;
    Position<0> origin{};
    origin.row = (down_ - place + (is_second ? last_band_ : 0)) * TileRows;
    origin.column = (left + (is_second ? 1 : 0)) * TileColumns;
    origin.bounds.is_side_by_side = place == 0;
    return origin;
  }

 private:
  unsigned down_;  // tiles with rows for both blocks
  unsigned across_;
  bool has_rest_;
  unsigned last_band_;  // the rows of those that go with the rest
  TileSchedule<TileRows, TileColumns, 0> bands_;
};

}  // namespace kiln
