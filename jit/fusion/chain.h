// What lies behind a value: the pointwise ops that compute it, and the other ops, its anchors, that they
// read.
#pragma once

#include <set>
#include <vector>

#include "jit/fusion/group.h"

namespace kiln {

// No kernel computes this op for others: whichever reads its result multiplies the data by the scales.
inline bool is_dequantize(const Node& node) { return std::holds_alternative<DequantizeOp>(node.op); }

inline bool is_view(const Node& node) { return is_strided_view(node.op) || is_indexed_view(node.op); }

// Whether the row engine computes a node: a reduction that keeps the last axis, and reduces no other.
bool is_row_reduction(const Problem& problem, const Node& node);

// The pointwise ops behind some values, and the row reductions over rows of the values' own shape, back to
// inputs and the results of anchors.
struct Chain {
  std::set<int> nodes;
  std::set<ValueId> leaves;
  bool reduces_rows = false;
};

// The shape that a value's chain is evaluated over: its own, or for one number a row, that of the rows.
Shape chain_shape(const Problem& problem, ValueId value);

Chain chain_of(const Problem& problem, const std::vector<Placement>& results);

// The same with no reduction in it. Absent values are skipped.
Chain pointwise_chain(const Problem& problem, List<ValueId> values);

// Whether a value can be read before any kernel has run.
bool is_given(const Problem& problem, ValueId value);

// The last node whose result a value's chain must wait for, or -1.
int last_anchor(const Problem& problem, const Placement& result);

// A group that only moves a value, and may change its dtype.
FusionGroup copy_group(const Problem& problem, ValueId value, const Operand& from, const Operand& to);

// Whether an epilogue on so many GEMMs can compute these.
bool can_fuse(const Problem& problem, const std::vector<Placement>& results, int gemms);

}  // namespace kiln
