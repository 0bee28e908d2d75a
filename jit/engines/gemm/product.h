// A matmul group as its kernels see it.
#pragma once

#include "jit/engines/frame.h"

namespace kiln {

// One operand: `outer` is the result's rows for A and its columns for B.
struct Factor {
  Operand operand;
  Axis outer;
  Axis depth;
  std::optional<Operand> twin = {};  // of the same shape and layout

  int twins() const { return twin ? 2 : 1; }
  // Its depth is not its contiguous axis.
  bool transposed() const { return operand.stride(outer.index) == 1; }
};

// Oriented so that the first output's contiguous axis is the frame's column: a column-major result is
// computed as the row-major transposed product. Twin products stay as they are, with the twin in B.
struct Product {
  explicit Product(const Group& group);

  // B^T A^T.
  Product transposed() const;

  const Expr& m() const { return frame.row.extent; }
  const Expr& n() const { return frame.column.extent; }
  const Expr& k() const { return a.depth.extent; }

  Frame frame;
  Factor a;
  Factor b;
};

}  // namespace kiln
