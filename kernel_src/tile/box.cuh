// Addresses a batch of matrices through a tensor map.
#pragma once

#include "ptx/tma.cuh"
#include "tile/schedule.cuh"

namespace kiln {

// Bit i of Batched says whether the tensor has batch axis i; if not, it is broadcast along it.
template <int Batched = -1, int BatchAxes>
Box<2 + BatchAxes> box_at(const Position<BatchAxes>& matrix, int row, int column) {
  Box<2 + BatchAxes> box{column, row};
#pragma unroll
  for (int axis = 0; axis < BatchAxes; ++axis)
    box.at[1 + BatchAxes - axis] = Batched >> axis & 1 ? matrix.batch[axis] : 0;
  return box;
}

}  // namespace kiln
