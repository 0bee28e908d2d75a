// Facts about where a tensor's elements lie.
#pragma once

#include <cstdint>
#include <span>

#include "jit/graph/expr.h"
#include "kiln/dtype.h"

namespace kiln {

// Kernels gain nothing from more: it is the width of a vector access, and what a tensor map needs.
inline constexpr int useful_align = 16;

// The least alignment of a tensor of this dtype: its element, or the byte that two of them share.
inline int least_align(DType dtype) { return (dtype_bits(dtype) + 7) / 8; }

struct Layout {
  const Shape& shape;
  const std::vector<Expr>& strides;
  DType dtype;

  // The last axis of stride 1 that is not of fixed extent 1, or -1.
  int unit_axis() const;
  // The first axis whose fixed stride is no multiple of `align` bytes, or -1.
  int axis_breaking(int align) const;
  // An axis whose fixed stride is seen to make two elements share an address, or -1.
  int overlapping_axis() const;
  // From the first element to the end of the last, at these values of the symbols. Saturates.
  std::int64_t span_bytes(std::span<const std::int64_t> symbols) const;
};

}  // namespace kiln
