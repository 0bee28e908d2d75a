// The groups of a grouped GEMM, and its evaluation.
#pragma once

#include <cstdint>
#include <vector>

#include "jit/graph/ops.h"
#include "jit/reference/arrays.h"

namespace kiln::reference {

// A group's part of M or of K.
struct GroupRange {
  std::int64_t first;
  std::int64_t count;
};

// Reads offsets or counts that divide `extent`, and makes them safe as GroupedMatmulOp says.
std::vector<GroupRange> group_ranges(Processor& processor, GroupedMatmulOp::Form form, const Array& offsets,
                                     std::int64_t extent);

// `bias` may be absent, and `result` is dense.
void multiply_groups(Processor& processor, const GroupedMatmulOp& op, const Array& a, const Array& b,
                     const Array& offsets, const Array& bias, const Array& result);

}  // namespace kiln::reference
