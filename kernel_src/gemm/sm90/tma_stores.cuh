// A warp's TMA stores, and the staging buffers in shared memory that they read.
#pragma once

#include "ptx/thread.cuh"
#include "tile/box.cuh"
#include "tile/groups.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
class TmaStores {
 public:
  explicit TmaStores(u8* buffers) : buffers_(buffers) {}

  // Waits until the oldest buffer has been read.
  template <class Tile>
  Tile& next_buffer() {
    static_assert(sizeof(Tile) <= Config::buffer_bytes);
    Tile& tile = *reinterpret_cast<Tile*>(buffers_ + next_ * Config::buffer_bytes);
    next_ = (next_ + 1) % Config::store_buffers;
    tma_store_wait<Config::store_buffers - 1>();
    __syncwarp();
    return tile;
  }

  template <class Tile, class Element, int Vector>
  static void send(const Tile& tile, const Position<Config::batch_axes>& matrix, int row, int column,
                   const View<Element, Vector>& view, const TensorMap& map) {
    fence_proxy_async();
    __syncwarp();
    // TMA clips a row only to 16 bytes, so it would write past a ragged end. Nor does it know where a group
    // ends.
    constexpr bool is_packed = Config::group_form == GroupForm::packed_rows;
    constexpr int batched = is_packed ? 0 : -1;
    constexpr int count = lesser<int>(Vector, 16 / sizeof(Element));
    const bool is_ragged = count * sizeof(Element) < 16 && view.columns * sizeof(Element) % 16 != 0 &&
                           column + Tile::box_columns > view.columns;
    const bool is_clipped = is_ragged || (is_packed && row + Tile::rows > view.rows);
    if (is_clipped) {
      using Piece = typename View<Element, Vector>::template Piece<count>;
      const int end = lesser(Tile::rows, view.rows - row) * Tile::box_columns;
#pragma unroll 1
      for (int i = fresh_lane_index() * count; i < end; i += 32 * count) {
        const int down = i / Tile::box_columns, along = i % Tile::box_columns;
        if (column + along < view.columns)
          *view.template at<count>(row + down, column + along) = tile.template element<Piece>(down, along);
      }
    }
    if (lane_index() == 0) {
      if (!is_clipped) tma_store(map, box_at<batched>(matrix, row, column), tile.box_address(0));
      tma_store_commit();
    }
  }

  // Shared memory must outlive the stores that read it.
  static void finish() { tma_store_wait<0>(); }

 private:
  u8* buffers_;
  unsigned next_ = 0;
};

}  // namespace kiln
