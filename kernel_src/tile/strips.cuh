// Shares out a batch of matrices for a kernel that has a block for each tile, and passes over it once.
#pragma once

#include "tile/schedule.cuh"

namespace kiln {

// Where this thread's Height strips of Width columns start. Config::across threads stand side by side.
template <class Config, int Width, int Height = 1, int BatchAxes>
Position<BatchAxes> thread_origin(const Position<BatchAxes>& extents) {
  constexpr int across = Config::across;
  const TileSchedule<Config::threads / across * Height, across * Width, BatchAxes> schedule(extents, 1);
  return schedule[blockIdx.x].moved(threadIdx.x / across * Height, threadIdx.x % across * Width);
}

}  // namespace kiln
