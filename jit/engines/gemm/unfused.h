// Takes a GEMM's fusion group apart, for engines that cannot compute it in one pass.
#pragma once

#include <vector>

#include "jit/codegen/plan_builder.h"

namespace kiln {

// One of the group's GEMMs alone, with any scales of its sums, and with `sums` as its result.
FusionGroup bare_gemm(const FusionGroup& fusion, int index, const Operand& sums);

// Adds a launch that applies the group's epilogue, which has no reduction, to the sums of each of its GEMMs.
void add_epilogue_step(PlanBuilder& plan, const FusionGroup& fusion, const std::vector<Operand>& sums);

// Whether tensor cores could take the group's operands, if only some were copied to rows of 16 bytes.
bool needs_aligned_copies(const FusionGroup& fusion);

// The group on such copies. With a plan, it adds the launches that make them.
FusionGroup on_aligned_copies(FusionGroup fusion, PlanBuilder* plan = nullptr);

}  // namespace kiln
