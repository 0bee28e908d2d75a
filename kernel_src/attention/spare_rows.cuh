// Fills the rows of a packed result that belong to no sequence. Left unwritten, they could hold NaN, which
// the next GEMM over all tokens would spread. Only the device knows which they are.
#pragma once

#include "attention/sequences.cuh"
#include "ptx/convert.cuh"

namespace kiln {

// Used by the first `Warps` warps of every block.
template <int Warps>
class SpareRows {
 public:
  SpareRows(const int* offsets, int sequences, int tokens)
      : before_(sequences > 0 ? clamp(offsets[0], 0, tokens) : 0),
        used_(sequences > 0 ? clamp(offsets[sequences], before_, tokens) - before_ : 0),
        count_(tokens - used_) {}

  // `address` takes a RowIndex.
  template <int Columns, class Address>
  void fill(float value, int splits, int heads, i64 column_stride, Address address) const {
#pragma unroll 1
    for (int spare = blockIdx.x; spare < count_; spare += gridDim.x) {
      const int token = spare < before_ ? spare : spare + used_;
#pragma unroll 1
      for (int row = threadIdx.x / 32; row < splits * heads; row += Warps)
        fill_row<Columns>(address(RowIndex{row / heads, 0, token, row % heads}), column_stride, value);
    }
  }

 private:
  template <int Columns, class Element>
  static void fill_row(Element* row, i64 column_stride, float value) {
#pragma unroll 1
    for (int column = lane_index(); column < Columns; column += 32)
      row[column * column_stride] = narrow<Element>(value);
  }

  int before_;  // spare rows ahead of the first sequence
  int used_;
  int count_;
};

}  // namespace kiln
