// The engine of gemm/general_gemm.cuh, which takes every GEMM.
#include "jit/codegen/epilogue.h"
#include "jit/codegen/plan_builder.h"
#include "jit/codegen/reduce_step.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/gemm.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/unfused.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr Capability general_gemm_capability{
    .kind = FusionKind::matmul,
    .architectures = every_architecture,
    .input_dtypes = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2, DType::e2m1},
    .output_dtypes = scalar_dtypes,
};

constexpr Knob general_gemm_knobs[] = {
    knob(&GeneralGemmKnobs::tile, "tile", {64, 128, 64}, keeps_bits),
    knob(&GeneralGemmKnobs::pdl, "dependent", {0, 1}, keeps_bits),
    knob(&GeneralGemmKnobs::split_k, "split", {1, 64}, splits_sum),
};

void declare_operand(KernelBuilder& kernel, const std::string& name, const GemmOperand& factor,
                     const Frame& frame, std::string_view outer) {
  kernel.flag(name + "_transposed", factor.transposed());
  kernel.member(fmt::format(
      "static auto {}(const Params& params, const Position<batch_axes>& at) {{\n  return {};\n}}", name,
      render_view(kernel, name, factor.operand, {frame.batch, factor.outer, factor.k}, outer,
                  "at.bounds.k_end")));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& /*gpu*/, GeneralGemmKnobs& knobs) {
  const int narrowest = fusion.dual != nullptr ? 128 : 64;
  derive(knobs, knobs.tile, narrowest);
  if (knobs.tile < narrowest) return "a dual GEMM takes a tile of 128";
  if (knobs.split_k > 1 && (fusion.dual != nullptr || fusion.grouping || !fusion.reductions.empty() ||
                            fusion.shape.size() == max_rank))
    return "K cannot be split in a dual or grouped GEMM, or before a reduction";
  return std::nullopt;
}

// The parts of K are one more batch axis, which only the result has.
void add_gemm_step(const FusionGroup& fusion, const GeneralGemmKnobs& knobs, PlanBuilder& plan) {
  Gemm gemm(fusion);
  if (knobs.split_k > 1)
    gemm.frame.batch.insert(gemm.frame.batch.begin(),
                            {-1 - static_cast<int>(fusion.shape.size()), knobs.split_k});
  const int tile = knobs.tile;
  const Expr tiles = gemm.tiles(tile, tile / gemm.b.duals());
  KernelBuilder kernel("gemm/general_gemm.cuh", "GeneralGemm");
  kernel.shape = {.grid = {plan.blocks_for(tiles, 0), 1, 1},
                  .threads = 256,
                  .shared_bytes = 2 * 16 * (tile + 4) * 4,
                  .dependent = knobs.pdl != 0};
  kernel.constant("tile", tile);
  kernel.size("k", gemm.k());
  kernel.flag("split_k", knobs.split_k > 1);
  if (knobs.split_k > 1) kernel.stride("part_k", ceil_div(gemm.k(), 16 * knobs.split_k) * 16);
  render_epilogue(kernel, fusion, gemm.frame);
  declare_operand(kernel, "a", gemm.a, gemm.frame, "params.rows");
  declare_operand(kernel, "b", gemm.b, gemm.frame, "params.columns");
  if (gemm.b.dual)
    declare_operand(kernel, "dual", {*gemm.b.dual, gemm.b.outer, gemm.b.k}, gemm.frame, "params.columns");
  plan.limit("the number of tiles", tiles);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * (kernel.shape.threads / 32)});
}

void emit(const FusionGroup& fusion, const GeneralGemmKnobs& knobs, PlanBuilder& plan) {
  if (knobs.split_k == 1) return add_gemm_step(fusion, knobs, plan);
  Shape shape = fusion.shape;
  shape.insert(shape.begin(), knobs.split_k);
  const Operand parts = plan.workspace.allocate(DType::f32, shape);
  add_gemm_step(bare_gemm(fusion, 0, parts), knobs, plan);
  if (fusion.epilogue.empty() && fusion.stores.size() == 1)
    return add_reduce_step(plan, Reduction::sum, parts, {0}, fusion.stores.front().operand);
  const Operand sums = plan.workspace.allocate(DType::f32, fusion.shape);
  add_reduce_step(plan, Reduction::sum, parts, {0}, sums);
  add_epilogue_step(plan, fusion, {sums});
}

}  // namespace

constinit const Engine engines::general_gemm = make_engine<GeneralGemmKnobs, emit, resolve_knobs>(
    {.name = "general_gemm", .capability = general_gemm_capability, .knobs = general_gemm_knobs});

}  // namespace kiln
