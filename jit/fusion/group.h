// A fusion group, which is the part of a problem that one engine computes, and where its tensors lie.
#pragma once

#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "jit/graph/problem.h"
#include "jit/launch/variant.h"

namespace kiln {

struct Scales;
struct Continuation;
struct Indices;

// A tensor that a kernel reads or writes: the caller's, or an intermediate one in the workspace. As in a
// Problem, a stride is the constant 0 on an axis of fixed extent 1, and the constant 1 on the contiguous
// axis.
struct Operand {
  Location location;
  DType dtype;
  Shape shape;
  std::vector<Expr> strides;
  int align;
  bool constant = false;
  std::vector<Scales> scales;  // its real value is the stored one times all of these
  // The further parts of a concat, or the indices of one gather or scatter. Only pointwise and row kernels
  // store through them. They and epilogues load through them, and a GEMM's weights may be a concat.
  std::vector<Continuation> continuations;
  std::vector<Indices> indices;

  bool is_strided() const;

  int element_bytes() const { return dtype_bits(dtype) / 8; }
  Expr bytes() const { return ceil_div(element_count(shape) * dtype_bits(dtype), 8); }
  // Axes count from the end, as broadcasting aligns them: -1 is the last. A missing axis has stride 0.
  Expr stride(int axis) const { return -axis > std::ssize(strides) ? 0 : strides.end()[axis]; }
};

// From index `start` on along an axis, which counts from the end, the elements are those of another operand.
struct Continuation {
  Operand operand;
  int axis;
  Expr start;
};

// Each element lies `stride` further for each unit of its index, which must be under `extent`.
struct Indices {
  Operand operand;
  Expr extent, stride;
};

// As in a DequantizeOp.
struct Scales {
  Operand operand;
  std::vector<std::int64_t> block;
  ScaleLayout layout = ScaleLayout::linear;

  // Axes count from the end, as in Operand::stride.
  std::int64_t block_along(int axis) const { return -axis > std::ssize(block) ? 0 : block.end()[axis]; }
  // Of swizzled scales: the one of the last two axes that has a scale for each index.
  int line_axis() const { return block_along(-2) == 1 ? -2 : -1; }
};

inline bool Operand::is_strided() const { return scales.empty() && continuations.empty() && indices.empty(); }

// A reduction's result as it would be without `keepdims`.
inline Operand without_reduced_axes(Operand result, const ReduceOp& op) {
  for (auto axis = op.axes.rbegin(); op.keepdims && axis != op.axes.rend(); ++axis) {
    result.shape.erase(result.shape.begin() + *axis);
    result.strides.erase(result.strides.begin() + *axis);
  }
  return result;
}

// A value of the graph, and where it is in memory.
struct Placement {
  ValueId value;
  Operand operand;
};

// A reduction that is fused into the group that computes its operand: over all of it, or in a row group over
// all but its last axis.
struct FusedReduction {
  Reduction kind;
  ValueId value;
  Operand destination;
};

// A quantize op, which the group that computes its operand applies as it goes.
struct Quantization {
  ValueId value;
  Operand data;
  Scales scales;
  std::optional<Operand> maxima = {};  // of its blocks, where an earlier launch finds them

  // 1 on an axis that cannot be longer. A whole axis is 0, or a power of two that covers its fixed extent.
  std::int64_t block_along(int axis) const {
    if (data.stride(axis) == 0) return 1;
    const std::int64_t extent = data.shape.end()[axis].as_constant().value_or(0);
    const bool is_covered = scales.block_along(axis) == 0 && extent > 0 && extent <= max_extent / 2;
    return is_covered ? static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(extent))
                      : scales.block_along(axis);
  }
};

// How a grouped GEMM divides M or K.
struct Grouping {
  GroupedMatmulOp::Form form;
  Operand offsets;
  Expr count;  // of groups
};

// What an epilogue does to an accumulator before all else, so that no main loop need know of it.
struct ScaleAndBias {
  std::vector<Scales> scales;   // those of its operands that do not change along K
  std::optional<Operand> bias;  // of a grouped GEMM, as [groups, 1, n]
};

inline FusionKind kind_of(const Node& node) { return fusion_kind(node.op); }

struct FusionGroup {
  const Problem* problem;
  FusionKind kind;

  // The op that is not pointwise, if any, and where its inputs are.
  const Node* anchor = nullptr;
  std::vector<std::optional<Operand>> operands = {};

  // In a dual GEMM, the second one, which has the same left operand. Its right operand is operands[2].
  const Node* dual = nullptr;
  std::optional<Grouping> grouping = {};
  std::vector<ScaleAndBias> scales_and_bias = {};  // for each GEMM

  // Pointwise ops in order, evaluated at each element of `shape`, and the values that they load. A row group
  // has reductions over the last axis among them. Attention has its score and mask functions here.
  Shape shape = {};
  std::vector<const Node*> epilogue = {};
  std::vector<Placement> loads = {};

  std::vector<Placement> stores = {};
  std::vector<FusedReduction> reductions = {};
  std::vector<Quantization> quantizations = {};

  // The results of its GEMMs, which an epilogue finds in registers.
  std::vector<ValueId> accumulators() const {
    std::vector<ValueId> values;
    for (const Node* node : {anchor, dual}) {
      if (node != nullptr) values.push_back(node->outputs[0]);
    }
    return values;
  }

  // Where a result of an anchor that takes no epilogue goes, if it is used.
  const Operand* destination(int result) const {
    for (const Placement& store : stores) {
      if (result < std::ssize(anchor->outputs) && store.value == anchor->outputs[result])
        return &store.operand;
    }
    return nullptr;
  }
};

// Shares out the caller's workspace.
class WorkspaceLayout {
 public:
  // A row-major tensor whose rows start on 16-byte boundaries. It has no gaps if it is one row.
  Operand allocate(DType dtype, const Shape& shape) {
    Operand operand{{Location::workspace, bytes_}, dtype, shape, {}, 16};
    const Shape padded = with_padded_rows(dtype, shape);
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

  // The shape that allocate() stores.
  static Shape with_padded_rows(DType dtype, Shape shape) {
    const int row_multiple = 128 / dtype_bits(dtype);
    if (shape.size() > 1) shape.back() = ceil_div(shape.back(), row_multiple) * row_multiple;
    return shape;
  }

  // Makes room up to this offset.
  void extend_to(const Expr& end) {
    bytes_ = max(bytes_, ceil_div(end, workspace_alignment) * workspace_alignment);
  }

  const Expr& bytes() const { return bytes_; }

 private:
  Expr bytes_ = 0;
};

}  // namespace kiln
