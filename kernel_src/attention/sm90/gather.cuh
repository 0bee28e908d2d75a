// Gathers a block of keys or values from pages so small that TMA would spend its time starting copies.
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "ptx/thread.cuh"
#include "tile/layout.cuh"

namespace kiln {

// One head of a pool of pages. Strides count elements.
template <class Element, int HeadSize>
struct PagePool {
  const Element* head;
  i64 page_stride;
  i64 token_stride;
  unsigned pages;
};

// Used by a whole warp, and returns once the tile is filled. Lane i of `pages[run]` has the page of row
// 32 * run + i. A page outside the pool gives zeros, as do the columns past the head.
template <int PageSize, int Unroll, class Tile, class Element, int HeadSize, int Runs>
void gather_rows(Tile& tile, const PagePool<Element, HeadSize>& pool, int first_key, int (&pages)[Runs]) {
  // Eight lanes take 16 bytes each of one row of a box.
  const int lane = fresh_lane_index();
  const int column = lane % 8 * (16 / sizeof(Element));
#pragma unroll Unroll
  for (int first_row = 0; first_row < Tile::rows; first_row += 4) {
    const int row = first_row + lane / 8;
    const unsigned page = __shfl_sync(full_mask, pages[0], row % 32);
    const bool is_live = page < pool.pages;
    const unsigned slot = static_cast<unsigned>(first_key + row) % PageSize;
    const Element* source = pool.head + (is_live ? page * pool.page_stride + slot * pool.token_stride : 0);
#pragma unroll
    for (int box = 0; box < Tile::boxes; ++box) {
      const int at = box * Tile::box_columns + column;
      const bool is_in_head = (box + 1) * Tile::box_columns <= HeadSize || at < HeadSize;
      cp_async_or_zero(tile.address(row, column) + box * Tile::box_bytes, source + (is_in_head ? at : 0),
                       is_live && is_in_head);
    }
    // Registers cannot be indexed, so the runs move up instead.
#pragma unroll
    for (int run = 1; run < Runs; ++run) pages[run - 1] = first_row % 32 == 28 ? pages[run] : pages[run - 1];
  }
  cp_async_wait_all();
  fence_proxy_async();
}

}  // namespace kiln
