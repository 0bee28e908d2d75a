// The scale of a block, from its largest magnitude. An epilogue renders each of its quantisations as:
//
//   using Element, Scale;
//   static constexpr int result;                // its value's index among the results
//   static constexpr int rows, columns;         // of a block; 0 is the whole axis
//   static constexpr bool partial_columns;      // a row may end within a block
//   static constexpr bool transposed;           // the data's View has rows and columns exchanged
//   static constexpr bool spread;               // an earlier launch finds the blocks' maxima
//   static View scales(params, at);             // indexed by block
//   static View maxima(params, at);             // likewise, if spread
//   static void visit_data(params, at, visit);  // visit(View), and any TensorMap
#pragma once

#include "ptx/math.cuh"
#include "ptx/types.cuh"

namespace kiln {

template <class Quantized>
struct BlockScale {
  using Scale = typename Quantized::Scale;
  // The largest finite Element is 1.75 times two to this power.
  static constexpr int top_exponent = is_same<typename Quantized::Element, e4m3> ? 8 : 15;

  explicit BlockScale(float amax) {
    if constexpr (is_same<Scale, e8m0>) {
      // The sum carries into the exponent where the significand is above 1.75.
      const int exponent = max(static_cast<int>((__float_as_uint(amax) + 0x1fffff) >> 23) - top_exponent, 0);
      stored = {static_cast<u8>(amax < infinity() ? exponent : 0xff)};
      inverse = __int_as_float((254 - exponent) << 23);
    } else {
      stored = max_or_nan(amax * (1 / (1.75f * (1 << top_exponent))), 0x1p-126f);
      inverse = fast_reciprocal(stored);
    }
  }

  Scale stored;
  float inverse;
};

// Along an axis whose blocks have this extent.
template <int Extent>
constexpr int block_index(unsigned index) {
  if constexpr (Extent == 0) {
    return 0;
  } else {
    return index / Extent;
  }
}

template <int Extent>
constexpr int block_count(unsigned elements) {
  return Extent == 0 ? 1 : block_index<Extent>(elements + Extent - 1);
}

}  // namespace kiln
