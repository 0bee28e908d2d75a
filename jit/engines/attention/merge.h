// Emits a launch of attention/merge.cuh.
#pragma once

#include <vector>

#include "jit/codegen/plan_builder.h"

namespace kiln {

// The shape of the LSE that goes with an output of this shape.
Shape lse_shape(const Shape& o);

struct MergeSplit {
  Operand o;
  Operand lse;
};

struct MergeStep {
  Shape shape;  // of the merged output
  // One whose tensors have an axis in front of `shape` stands for as many splits as that is long.
  std::vector<MergeSplit> splits;
  bool splits_in_base_2;
  const Operand* o;  // either may be null
  const Operand* lse;
  bool lse_in_base_2;  // true if the splits are
};

void add_merge_step(PlanBuilder& plan, const MergeStep& merge);

}  // namespace kiln
