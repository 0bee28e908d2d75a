// Fills the rows of a packed result that belong to no sequence. Left unwritten, they could hold NaN, which
// the next GEMM over all tokens would spread. Only the device knows which they are.
#pragma once

#include "attention/sequences.cuh"
#include "ptx/convert.cuh"

namespace kiln {

template <class Element>
void set_element(Element* address, float value) {
  *address = narrow<Element>(value);
}

// Fills one token's rows, in every split and head. Used by `Warps` warps. `address` takes a RowIndex.
template <int Warps, int Columns, class Address>
void fill_token(float value, int batch, int token, int splits, int heads, i64 column_stride,
                Address address) {
#pragma unroll 1
  for (int row = threadIdx.x / 32; row < splits * heads; row += Warps) {
    auto* first = address(RowIndex{row / heads, batch, token, row % heads});
#pragma unroll 1
    for (int column = lane_index(); column < Columns; column += 32)
      set_element(first + column * column_stride, value);
  }
}

// Used by the first `Warps` warps of every block.
template <int Warps>
class SpareRows {
 public:
  SpareRows(const int* offsets, int sequences, int tokens)
      : before_(sequences > 0 ? clamp(offsets[0], 0, tokens) : 0),
        used_(sequences > 0 ? clamp(offsets[sequences], before_, tokens) - before_ : 0),
        count_(tokens - used_) {}

  template <int Columns, class Address>
  void fill(float value, int splits, int heads, i64 column_stride, Address address) const {
#pragma unroll 1
    for (int spare = blockIdx.x; spare < count_; spare += gridDim.x)
      fill_token<Warps, Columns>(value, 0, spare < before_ ? spare : spare + used_, splits, heads,
                                 column_stride, address);
  }

 private:
  int before_;  // spare rows ahead of the first sequence
  int used_;
  int count_;
};

}  // namespace kiln
