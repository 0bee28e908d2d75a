// The order in which thread blocks take the tiles of attention. Compiles on the host too.
#pragma once

#include "tile/layout.cuh"

namespace kiln {

// Longest tile first, swizzled for L2. A batch_head is one batch entry's heads that share a tile. They go in
// sections whose K and V fit L2 together. Within a section the last tiles come first, because a causal mask
// makes them the longest. The last section has at least `last_section` of them: if it had few tiles, its
// longest would start when all else is nearly done.
struct AttentionOrder {
  struct Place {
    int batch_head;
    int tile;
    int split;  // of split-KV
  };

  constexpr unsigned count() const { return batch_heads * tiles * splits; }

  constexpr Place operator[](unsigned index) const {
    const unsigned split = index / (batch_heads * tiles);
    index -= split * batch_heads * tiles;
    const unsigned last =
        (batch_heads - lesser(greater(section, last_section), batch_heads)) / section * section;
    const unsigned first = lesser(index / tiles / section * section, last);
    const unsigned width = first == last ? batch_heads - first : section;
    index -= first * tiles;
    return {static_cast<int>(first + index % width), static_cast<int>(tiles - 1 - index / width),
            static_cast<int>(split)};
  }

  unsigned batch_heads;
  unsigned tiles;
  unsigned splits;
  unsigned section;
  unsigned last_section;
};

// Packed sequences share one row of tiles. Sequence i starts at this one, which leaves it enough whatever its
// length, and can be found from its offset alone.
constexpr int first_packed_tile(int sequence, int offset, int tile_queries) {
  return offset / tile_queries + sequence;
}

}  // namespace kiln
