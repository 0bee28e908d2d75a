// The part of a problem that one engine computes.
#pragma once

#include <optional>
#include <vector>

#include "jit/graph/problem.h"
#include "jit/launch/variant.h"

namespace kiln {

struct Scales;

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

  int element_bytes() const { return dtype_bits(dtype) / 8; }
  Expr bytes() const { return ceil_div(element_count(shape) * dtype_bits(dtype), 8); }
  // Axes count from the end, as broadcasting aligns them: -1 is the last. A missing axis has stride 0.
  Expr stride(int axis) const { return -axis > std::ssize(strides) ? 0 : strides.end()[axis]; }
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

// A value of the graph, and where it is in memory.
struct Placement {
  ValueId value;
  Operand operand;
};

// A reduction over all of a value, which the group that computes the value folds as it goes.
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
  std::optional<Operand> maxima = {};  // of its blocks, where one launch measures them for the next

  // 1 on an axis that cannot be longer. A whole axis is 0, or a power of two that covers its fixed extent.
  std::int64_t block_along(int axis) const;
};

// How a grouped product divides its rows or its depth.
struct Grouping {
  GroupedMatmulOp::Form form;
  Operand offsets;
  Expr count;  // of groups
};

// What an epilogue does to a product before all else, so that no main loop need know of it.
struct ScaleAndBias {
  std::vector<Scales> scales;   // those of its operands that do not change along the depth
  std::optional<Operand> bias;  // of a grouped product, as [groups, 1, n]
};

enum class FusionKind { pointwise, matmul, reduce, attention, attention_backward, merge, quantize };

FusionKind kind_of(const Node& node);

struct FusionGroup {
  const Problem* problem;
  FusionKind kind;

  // The op that is not pointwise, if any, and where its inputs are.
  const Node* anchor = nullptr;
  std::vector<std::optional<Operand>> operands = {};

  // A second product of the same left operand, computed with the first. Its right operand is operands[2].
  const Node* dual = nullptr;
  std::optional<Grouping> grouping = {};
  std::vector<ScaleAndBias> scales_and_bias = {};  // for each product

  // Pointwise ops in order, evaluated at each element of `shape`, and the values that they load.
  Shape shape = {};
  std::vector<const Node*> epilogue = {};
  std::vector<Placement> loads = {};

  std::vector<Placement> stores = {};
  std::vector<FusedReduction> reductions = {};
  std::vector<Quantization> quantizations = {};

  // The values that an epilogue finds in accumulators.
  std::vector<ValueId> products() const {
    std::vector<ValueId> values;
    for (const Node* node : {anchor, dual}) {
      if (node != nullptr) values.push_back(node->outputs[0]);
    }
    return values;
  }

  // Where a result of an anchor that takes no epilogue goes, if it is used.
  const Operand* destination(int result) const {
    for (const Placement& store : stores) {
      if (store.value == anchor->outputs[result]) return &store.operand;
    }
    return nullptr;
  }
};

}  // namespace kiln
