// A matmul group as its kernels see it.
#pragma once

#include "jit/codegen/frame.h"
#include "jit/engines/engine.h"

namespace kiln {

// One operand: `outer` is the result's rows for A and its columns for B.
struct Factor {
  Operand operand;
  Axis outer;
  Axis depth;
  std::optional<Operand> dual = {};  // of the same shape and layout

  int twins() const { return dual ? 2 : 1; }
  // Its depth is not its contiguous axis.
  bool transposed() const { return operand.stride(outer.index) == 1; }
  // Its place in the graph's op, whichever way the product is oriented.
  const char* ordinal() const { return depth.index == -1 ? "first" : "second"; }
};

// Oriented so that the first output's contiguous axis is the frame's column: a column-major result is
// computed as the row-major transposed product. Twin products stay as they are, with the twin in B, and so
// do those whose rows are grouped. The group is the one batch axis of a grouped product.
struct Gemm {
  explicit Gemm(const FusionGroup& fusion);

  // B^T A^T.
  Gemm transposed() const;

  const Expr& m() const { return frame.row.extent; }
  const Expr& n() const { return frame.column.extent; }
  const Expr& k() const { return a.depth.extent; }

  // With groups, at most so many.
  Expr tiles(int tile_rows, int tile_columns) const;
  bool has_form(GroupedMatmulOp::Form form) const { return grouping && grouping->form == form; }
  bool has_grouped_rows() const { return grouping && !has_form(GroupedMatmulOp::Form::packed_k); }
  bool has_block_scales() const { return !a.operand.scales.empty() || !b.operand.scales.empty(); }

  // Why an operand cannot be moved 16 bytes at a time.
  Unsupported misaligned() const;
  // Why TMA cannot load the operands.
  Unsupported beyond_tma() const;

  Frame frame;
  Factor a;
  Factor b;
  std::optional<Grouping> grouping;
};

}  // namespace kiln
