// Takes a GEMM's fusion group apart, for engines that cannot compute it in one pass.
#pragma once

#include <functional>
#include <vector>

#include "jit/codegen/plan_builder.h"
#include "jit/engines/gemm/gemm.h"

namespace kiln {

// One of the group's GEMMs alone, with any scales of its sums, and with `sums` as its result.
FusionGroup bare_gemm(const FusionGroup& fusion, int index, const Operand& sums);

// Adds a launch that applies the group's epilogue, which has no reduction, to the sums of each of its GEMMs.
void add_epilogue_step(PlanBuilder& plan, const FusionGroup& fusion, const std::vector<Operand>& sums);

// Split-K through the workspace: the parts of K are one more batch axis, which only the sums have.
Unsupported split_k_misfit(const FusionGroup& fusion, int parts);
Gemm with_parts_of_k(Gemm gemm, const FusionGroup& fusion, int parts);
// What own_part_of_k reads. A part is a multiple of `tile_k`.
void declare_parts_of_k(KernelBuilder& kernel, const Gemm& gemm, int parts, int tile_k);
// Calls `add_gemm`, and with several parts adds the launches that sum them and apply the epilogue.
void add_split_k_steps(PlanBuilder& plan, const FusionGroup& fusion, int parts,
                       const std::function<void(const FusionGroup&)>& add_gemm);

// Whether tensor cores could take the group's operands, if only some were copied to rows of 16 bytes.
bool needs_aligned_copies(const FusionGroup& fusion);

// The group on such copies. With a plan, it adds the launches that make them.
FusionGroup on_aligned_copies(FusionGroup fusion, PlanBuilder* plan = nullptr);

// Likewise for weights that are a concat.
bool has_joined_weights(const FusionGroup& fusion);
FusionGroup on_joined_copy(FusionGroup fusion, PlanBuilder* plan = nullptr);

}  // namespace kiln
