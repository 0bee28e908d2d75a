// Splits a problem into groups that single engines can compute.
#pragma once

#include <vector>

#include "jit/fusion/group.h"

namespace kiln {

struct Partition {
  std::vector<FusionGroup> groups;  // in launch order; they point into the problem
  WorkspaceLayout workspace;        // holds the values that pass between them
  std::vector<Limit> limits;
};

// Each GEMM takes the pointwise ops that follow it at its own shape, their reductions to one number, and a
// second GEMM that they join it with. The other pointwise ops join a row or quantize group, or get kernels of
// their own. One that two groups need is computed in both.
Partition partition(const Problem& problem);

}  // namespace kiln
