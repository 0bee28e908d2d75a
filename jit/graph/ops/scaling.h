// Block scales: dequantize and quantize.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "jit/support/math.h"
#include "kiln/graph.h"

namespace kiln {

// For extents that are numbers or expressions. `block` divides the last axes of `shape`, and 0 is a whole
// axis.
template <class Extent>
std::vector<Extent> scale_shape(std::vector<Extent> shape, List<std::int64_t> block,
                                ScaleLayout layout = ScaleLayout::linear) {
  auto extent = shape.end() - std::ssize(block);
  for (const std::int64_t side : block) {
    *extent = side == 0 ? 1 : ceil_div(*extent, side);
    ++extent;
  }
  if (layout == ScaleLayout::linear) return shape;

  constexpr std::int64_t tile_lines = 128, tile_blocks = 4;
  Extent &lines = shape.end()[-2], &blocks = shape.back();
  if (block.back() == 1) std::swap(lines, blocks);
  lines = ceil_div(lines, tile_lines);
  blocks = ceil_div(blocks, tile_blocks);
  shape.emplace_back(tile_lines * tile_blocks);
  return shape;
}

}  // namespace kiln
