// Shares out the caller's workspace.
#pragma once

#include <utility>

#include "jit/fusion/group.h"

namespace kiln {

class WorkspaceLayout {
 public:
  // A row-major tensor whose rows start on 16-byte boundaries.
  Operand allocate(DType dtype, const Shape& shape) {
    Operand operand{{Location::workspace, bytes_}, dtype, shape, {}, 16};
    Shape padded = shape;
    const int row_multiple = 16 / operand.element_bytes();
    if (shape.size() > 1) padded.back() = ceil_div(shape.back(), row_multiple) * row_multiple;
    operand.strides = row_major_strides(padded);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) operand.strides[axis] = 0;
    }
    bytes_ = bytes_ + ceil_div(element_count(padded) * operand.element_bytes(), workspace_alignment) *
                          workspace_alignment;
    return operand;
  }

  // The same with its last two axes exchanged in memory.
  Operand allocate_column_major(DType dtype, Shape shape) {
    std::swap(shape.end()[-2], shape.back());
    Operand operand = allocate(dtype, shape);
    std::swap(operand.shape.end()[-2], operand.shape.back());
    std::swap(operand.strides.end()[-2], operand.strides.back());
    return operand;
  }

  const Expr& bytes() const { return bytes_; }

 private:
  Expr bytes_ = 0;
};

}  // namespace kiln
