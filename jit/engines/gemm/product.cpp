// A matmul group as its kernels see it.
#include "jit/engines/gemm/product.h"

#include <utility>

namespace kiln {

Product::Product(const Group& group) {
  const Operand& left = *group.operands[0];
  const Operand& right = *group.operands[1];
  frame.row = {-2, group.shape.end()[-2]};
  frame.column = {-1, group.shape.back()};
  frame.batch = long_axes(group.shape);
  std::erase_if(frame.batch, [](const Axis& axis) { return axis.index >= -2; });
  // A batch of single rows against one matrix, as in decoding, is one product of many rows.
  if (frame.row.extent == 1 && !frame.batch.empty() && right.stride(frame.batch.back().index) == 0) {
    frame.row = frame.batch.back();
    frame.batch.pop_back();
  }
  a = {left, frame.row, {-1, left.shape.back()}};
  b = {right, frame.column, {-2, left.shape.back()}};
  if (group.twin != nullptr) {
    b.twin = group.operands[2];
  } else if (!group.stores.empty() && group.stores.front().operand.stride(frame.row.index) == 1) {
    *this = transposed();
  }
}

Product Product::transposed() const {
  Product other = *this;
  std::swap(other.frame.row, other.frame.column);
  std::swap(other.a, other.b);
  return other;
}

}  // namespace kiln
