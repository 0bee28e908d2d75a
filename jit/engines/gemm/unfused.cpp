// Takes a GEMM's fusion group apart.
#include "jit/engines/gemm/unfused.h"

#include "jit/codegen/reduce_step.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/engines/elementwise/pointwise.h"
#include "jit/engines/gemm/gemm.h"
#include "jit/graph/layout.h"

namespace kiln {
namespace {

bool is_aligned(const Operand& operand) {
  return operand.align >= useful_align && (operand.stride(-1) == 1 || operand.stride(-2) == 1);
}

}  // namespace

FusionGroup bare_gemm(const FusionGroup& fusion, int index, const Operand& sums) {
  return {.problem = fusion.problem,
          .kind = FusionKind::matmul,
          .anchor = fusion.anchor,
          .operands = {fusion.operands[0], fusion.operands[1 + index]},
          .scales_and_bias = {fusion.scales_and_bias[index]},
          .shape = fusion.shape,
          .stores = {{fusion.anchor->outputs[0], sums}}};
}

void add_epilogue_step(PlanBuilder& plan, const FusionGroup& fusion, const std::vector<Operand>& sums) {
  FusionGroup epilogue{.problem = fusion.problem,
                       .kind = FusionKind::pointwise,
                       .shape = fusion.shape,
                       .epilogue = fusion.epilogue,
                       .loads = fusion.loads,
                       .stores = fusion.stores};
  for (auto place = sums.begin(); const ValueId gemm : fusion.accumulators())
    epilogue.loads.push_back({gemm, *place++});
  Choice(PointwiseKnobs{}).emit(epilogue, plan);
}

Unsupported split_k_misfit(const FusionGroup& fusion, int parts) {
  if (parts > 1 && (fusion.dual != nullptr || fusion.grouping || !fusion.reductions.empty()))
    return "K cannot be split in a dual or grouped GEMM, or before a reduction";
  if (parts > 1 && fusion.shape.size() == max_rank)
    return "split-K needs one more axis than a result can have";
  return std::nullopt;
}

Gemm with_parts_of_k(Gemm gemm, const FusionGroup& fusion, int parts) {
  if (parts > 1)
    gemm.frame.batch.insert(gemm.frame.batch.begin(), {-1 - static_cast<int>(fusion.shape.size()), parts});
  return gemm;
}

void declare_parts_of_k(KernelBuilder& kernel, const Gemm& gemm, int parts, int tile_k) {
  kernel.flag("split_k", parts > 1);
  if (parts > 1) kernel.stride("part_k", ceil_div(gemm.k(), tile_k * parts) * tile_k);
}

void add_split_k_steps(PlanBuilder& plan, const FusionGroup& fusion, int parts,
                       const std::function<void(const FusionGroup&)>& add_gemm) {
  if (parts == 1) return add_gemm(fusion);
  Shape shape = fusion.shape;
  shape.insert(shape.begin(), parts);
  const Operand partial_sums = plan.workspace.allocate(DType::f32, shape);
  add_gemm(bare_gemm(fusion, 0, partial_sums));
  if (fusion.epilogue.empty() && fusion.stores.size() == 1)
    return add_reduce_step(plan, Reduction::sum, partial_sums, {0}, fusion.stores.front().operand);
  const Operand sums = plan.workspace.allocate(DType::f32, fusion.shape);
  add_reduce_step(plan, Reduction::sum, partial_sums, {0}, sums);
  add_epilogue_step(plan, fusion, {sums});
}

// A grouped GEMM may read little of its weights. A batch-invariant one must keep the bits that its pins have.
bool needs_aligned_copies(const FusionGroup& fusion) {
  if (fusion.kind != FusionKind::matmul || fusion.grouping || fusion.problem->constraints.batch_invariant)
    return false;
  const Gemm gemm(fusion);
  if (!gemm.misaligned() || gemm.beyond_tensor_cores() || gemm.k() == 1) return false;
  return std::all_of(
      fusion.operands.begin(), fusion.operands.end(), [](const std::optional<Operand>& operand) {
        return is_aligned(*operand) || (operand->element_bytes() > 1 && operand->scales.empty());
      });
}

FusionGroup on_aligned_copies(FusionGroup fusion, PlanBuilder* plan) {
  if (!needs_aligned_copies(fusion)) return fusion;
  WorkspaceLayout unused;
  WorkspaceLayout& workspace = plan != nullptr ? plan->workspace : unused;
  for (std::size_t i = 0; i < fusion.operands.size(); ++i) {
    Operand& operand = *fusion.operands[i];
    if (is_aligned(operand)) continue;
    // A copy keeps the contiguous axis. Where there is none, it makes K that.
    const bool is_column_major = operand.stride(-2) == 1 || (operand.stride(-1) != 1 && i > 0);
    const Operand copy = is_column_major ? workspace.allocate_column_major(operand.dtype, operand.shape)
                                         : workspace.allocate(operand.dtype, operand.shape);
    if (plan != nullptr) add_copy_step(*plan, fusion, operand, copy);
    operand = copy;
  }
  return fusion;
}

bool has_joined_weights(const FusionGroup& fusion) {
  return fusion.kind == FusionKind::matmul && !fusion.operands[1]->continuations.empty();
}

FusionGroup on_joined_copy(FusionGroup fusion, PlanBuilder* plan) {
  if (!has_joined_weights(fusion)) return fusion;
  WorkspaceLayout unused;
  Operand& weights = *fusion.operands[1];
  const Operand copy =
      (plan != nullptr ? plan->workspace : unused).allocate_column_major(weights.dtype, weights.shape);
  if (plan != nullptr) add_copy_step(*plan, fusion, weights, copy);
  weights = copy;
  return fusion;
}

}  // namespace kiln
