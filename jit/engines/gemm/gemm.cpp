// A matmul group as its kernels see it.
#include "jit/engines/gemm/gemm.h"

#include <utility>

#include "jit/support/format.h"

namespace kiln {
namespace {

bool is_column_major(const FusionGroup& fusion, const Frame& frame) {
  if (!fusion.stores.empty()) return fusion.stores.front().operand.stride(frame.row.index) == 1;
  return !fusion.quantizations.empty() && fusion.quantizations.front().data.stride(frame.row.index) == 1;
}

}  // namespace

Gemm::Gemm(const FusionGroup& fusion) : grouping(fusion.grouping) {
  const Operand& left = *fusion.operands[0];
  const Operand& right = *fusion.operands[1];
  frame.row = {-2, fusion.shape.end()[-2]};
  frame.column = {-1, fusion.shape.back()};
  frame.batch = long_axes(fusion.shape);
  std::erase_if(frame.batch, [](const Axis& axis) { return axis.index >= -2; });
  if (grouping) {
    frame.batch = {{-3, grouping->count}};
  } else if (frame.row.extent == 1 && !frame.batch.empty() && right.stride(frame.batch.back().index) == 0) {
    // A batch of single rows against one matrix, as in decoding, is one product of many rows.
    frame.row = frame.batch.back();
    frame.batch.pop_back();
  }
  a = {left, frame.row, {-1, left.shape.back()}};
  b = {right, frame.column, {-2, left.shape.back()}};
  if (fusion.dual != nullptr) {
    b.dual = fusion.operands[2];
  } else if (!has_grouped_rows() && is_column_major(fusion, frame)) {
    *this = transposed();
  }
}

Expr Gemm::tiles(int tile_rows, int tile_columns) const {
  if (!has_form(GroupedMatmulOp::Form::packed_rows)) return frame.tiles(tile_rows, tile_columns);
  // Each offset can split a tile in two.
  return min(ceil_div(m(), tile_rows) + grouping->count + 1, m()) * ceil_div(n(), tile_columns);
}

Unsupported Gemm::misaligned() const {
  for (const Factor* factor : {&a, &b}) {
    if (factor->operand.align < 16) {
      return fmt::format(
          "it needs addresses and strides that are multiples of 16 bytes, and the {} operand's alignment is "
          "{}",
          factor->ordinal(), factor->operand.align);
    }
    if (!factor->transposed() && factor->operand.stride(factor->depth.index) != 1)
      return fmt::format("it needs a stride of 1 along the {} operand's rows or columns", factor->ordinal());
  }
  return std::nullopt;
}

Unsupported Gemm::beyond_tma() const {
  constexpr int most_batch_axes = 3;  // a tensor map has five axes
  if (frame.batch.size() > most_batch_axes)
    return fmt::format("TMA takes at most {} batch axes", most_batch_axes);
  if (k() == 0) return "the depth is 0";
  return misaligned();
}

Gemm Gemm::transposed() const {
  Gemm other = *this;
  std::swap(other.frame.row, other.frame.column);
  std::swap(other.a, other.b);
  return other;
}

}  // namespace kiln
