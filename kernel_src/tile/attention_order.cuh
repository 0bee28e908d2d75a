// The order in which blocks take the tiles of attention. Compiles on the host too.
#pragma once

#include "tile/layout.cuh"

namespace kiln {

// A stream is the heads that share a tile, in one batch entry; its tiles differ in their queries. Streams go
// in sections whose keys and values fit L2 together. Within a section the last tiles come first, because a
// causal mask makes them the longest. Leftover streams join the last section: on their own, their longest
// tiles would start when all else is nearly done.
struct AttentionOrder {
  struct Place {
    int stream;
    int tile;
    int part;  // of the keys
  };

  constexpr unsigned count() const { return streams * tiles * parts; }

  constexpr Place operator[](unsigned index) const {
    const unsigned part = index / (streams * tiles);
    index -= part * streams * tiles;
    const unsigned last = (greater(streams / section, 1U) - 1) * section;
    const unsigned first = lesser(index / tiles / section * section, last);
    const unsigned width = first == last ? streams - first : section;
    index -= first * tiles;
    return {static_cast<int>(first + index % width), static_cast<int>(tiles - 1 - index / width),
            static_cast<int>(part)};
  }

  unsigned streams;
  unsigned tiles;
  unsigned parts;
  unsigned section;
};

// Packed sequences share one row of tiles. Sequence i starts at this one, which leaves it enough whatever its
// length, and can be found from its offset alone.
constexpr int first_packed_tile(int sequence, int offset, int tile_queries) {
  return offset / tile_queries + sequence;
}

}  // namespace kiln
