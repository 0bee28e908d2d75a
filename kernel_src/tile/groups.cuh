// The tile scheduler of a GEMM, grouped or not. Compiles on the host too.
#pragma once

#include "tile/pair_schedule.cuh"

namespace kiln {

// As Graph::grouped_matmul describes them.
enum class GroupForm { none, packed_rows, masked_rows, packed_k };

// Walks over sections: runs of rows that belong to one group, or to none. Whatever `offsets(i)` gives, the
// sections cover every row of the result once and stay within the extents. The group is the one batch axis.
template <GroupForm Form, int TileRows, int TileColumns, class Offsets, bool InPairs = false>
class GroupSchedule {
 public:
  constexpr GroupSchedule(const Position<1>& extents, int raster_group, Offsets offsets)
      : extents_(extents), raster_group_(raster_group), offsets_(offsets) {}

  // Whether there is such a tile. `index` must not decrease between calls.
  constexpr bool reaches(unsigned index) {
    while (index >= end_tile_) {
      if (section_ + 1 == sections()) return false;
      ++section_;
      enter_section();
      first_tile_ = end_tile_;
      end_tile_ += tiles().count();
    }
    return true;
  }

  // The tile that was last reached.
  constexpr Position<1> operator[](unsigned index) const {
    const Position<0> tile = tiles()[index - first_tile_];
    const int groups = extents_.batch[0];
    const int k = extents_.bounds.k_end;
    if constexpr (Form == GroupForm::packed_rows) {
      const bool is_live = section_ > 0 && section_ <= groups;
      return {begin_ + tile.row,
              tile.column,
              {is_live ? section_ - 1 : 0},
              {end_, is_live ? end_ : 0, 0, is_live ? k : 0, tile.bounds.is_side_by_side}};
    } else if constexpr (Form == GroupForm::masked_rows) {
      const bool is_live = section_ < groups;
      return {begin_ + tile.row,
              tile.column,
              {is_live ? section_ : section_ - groups},
              {extents_.row, is_live ? end_ : 0, 0, is_live ? k : 0}};
    } else {
      return {
          tile.row, tile.column, {section_}, {extents_.row, begin_ < end_ ? extents_.row : 0, begin_, end_}};
    }
  }

 private:
  // Packed rows have spare ones before and after the groups. The spare tiles of masked rows come after all
  // the live ones, so that every block gets its share of the work.
  constexpr int sections() const {
    const int groups = extents_.batch[0];
    return Form == GroupForm::packed_rows ? groups + 2 : Form == GroupForm::masked_rows ? 2 * groups : groups;
  }

  constexpr void enter_section() {
    const int groups = extents_.batch[0];
    if constexpr (Form == GroupForm::packed_rows) {
      begin_ = end_;
      end_ = section_ > groups ? extents_.row : offset(section_, begin_, extents_.row);
    } else if constexpr (Form == GroupForm::masked_rows) {
      const bool is_live = section_ < groups;
      const int count = offset(is_live ? section_ : section_ - groups, 0, extents_.row);
      begin_ = is_live ? 0 : lesser(divide_up(count, TileRows) * TileRows, extents_.row);
      end_ = is_live ? count : extents_.row;
    } else {
      begin_ = section_ == 0 ? offset(0, 0, extents_.bounds.k_end) : end_;
      end_ = offset(section_ + 1, begin_, extents_.bounds.k_end);
    }
  }

  constexpr int offset(int index, int least, int most) const {
    return lesser(greater<int>(offsets_(index), least), most);
  }

  constexpr auto tiles() const {
    const Position<0> extents{Form == GroupForm::packed_k ? extents_.row : end_ - begin_, extents_.column};
    if constexpr (InPairs) {
      static_assert(Form == GroupForm::packed_rows);
      return PairSchedule<TileRows, TileColumns>(extents, raster_group_);
    } else {
      return TileSchedule<TileRows, TileColumns, 0>(extents, raster_group_);
    }
  }

  Position<1> extents_;
  int raster_group_;
  Offsets offsets_;
  int section_ = -1;
  int begin_ = 0, end_ = 0;  // the section's rows, or its range of K
  unsigned first_tile_ = 0, end_tile_ = 0;
};

// For `for (tile = first; schedule.reaches(tile); tile += stride) schedule[tile]`. A grouped one reads its
// offsets as it goes, and so only after pdl_wait().
template <class Config, int TileRows, int TileColumns, bool InPairs = false>
constexpr auto gemm_schedule(const typename Config::Params& params, Position<Config::batch_axes> extents,
                             int raster_group) {
  extents.bounds = {extents.row, extents.row, 0, params.k};
  if constexpr (Config::group_form == GroupForm::none) {
    return TileSchedule<TileRows, TileColumns, Config::batch_axes>(extents, raster_group);
  } else {
    const auto offsets = [&params](int index) { return Config::group_offset(params, index); };
    return GroupSchedule<Config::group_form, TileRows, TileColumns, decltype(offsets), InPairs>(
        extents, raster_group, offsets);
  }
}

// With Config::split_k, the first batch axis counts parts of K, of Params::part_k each.
template <class Config>
constexpr auto own_part_of_k(const typename Config::Params& params, Position<Config::batch_axes> origin) {
  if constexpr (Config::split_k) {
    origin.bounds.k_begin = lesser<long long>(origin.batch[0] * params.part_k, params.k);
    origin.bounds.k_end = lesser<long long>(origin.bounds.k_begin + params.part_k, params.k);
  }
  return origin;
}

}  // namespace kiln
