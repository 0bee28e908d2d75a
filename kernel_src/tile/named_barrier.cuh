// The ids of all named barriers (bar.sync). A block has 16, and id 0 belongs to __syncthreads. Two uses may
// share an id only if no kernel has both.
#pragma once

namespace kiln {

struct NamedBarrier {
  enum : int {
    pingpong = 1,           // plus the consumer warpgroup
    column_maxima = 3,      // plus the team of warps that quantises a block, up to 8 teams
    tile_passed_over = 11,  // plus the consumer warpgroup
    k_tail_zeroed = 14,     // plus, in ping-pong, the consumer warpgroup

    split_k_stages_free = 1,

    backward_block_boundary = 1,
    backward_p_written = 2,
  };
};

}  // namespace kiln
