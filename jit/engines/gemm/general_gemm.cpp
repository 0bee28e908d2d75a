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
    knob(&GeneralGemmKnobs::tile_n, "n", {64, 256, 64}, keeps_bits),
};

void declare_operand(KernelBuilder& kernel, const std::string& name, const GemmOperand& factor,
                     const Gemm& gemm, std::string_view outer) {
  const bool is_transposed = factor.transposed();
  const Frame frame{gemm.frame.batch, factor.outer, factor.k};
  kernel.flag(name + "_transposed", is_transposed);
  kernel.member(fmt::format(
      "static auto {}(const Params& params, const Position<batch_axes>& at) {{\n  return {};\n}}", name,
      is_transposed ? render_view(kernel, name, factor.operand, frame.transposed(), "at.bounds.k_end", outer)
                    : render_view(kernel, name, factor.operand, frame, outer, "at.bounds.k_end")));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& /*gpu*/, GeneralGemmKnobs& knobs) {
  const int narrowest = fusion.dual != nullptr ? 128 : 64;
  derive(knobs, knobs.tile, narrowest);
  derive(knobs, knobs.tile_n, knobs.tile);
  if (knobs.tile_n % narrowest != 0) return "a dual GEMM takes a tile of 128";
  return split_k_misfit(fusion, knobs.split_k);
}

void add_gemm_step(const FusionGroup& fusion, const GeneralGemmKnobs& knobs, PlanBuilder& plan) {
  const Gemm gemm = with_parts_of_k(Gemm(fusion), fusion, knobs.split_k);
  const Expr tiles = gemm.tiles(knobs.tile, knobs.tile_n / gemm.b.duals());
  KernelBuilder kernel("gemm/general_gemm.cuh", "GeneralGemm");
  kernel.shape = {.grid = {plan.blocks_for(tiles, 0), 1, 1},
                  .threads = 256,
                  .shared_bytes = 2 * 16 * (knobs.tile + knobs.tile_n + 8) * 4,
                  .dependent = knobs.pdl != 0};
  kernel.constants({{"tile_m", knobs.tile}, {"tile_n", knobs.tile_n}});
  kernel.size("k", gemm.k());
  declare_parts_of_k(kernel, gemm, knobs.split_k, 16);
  render_epilogue(kernel, fusion, gemm.frame);
  declare_operand(kernel, "a", gemm.a, gemm, "params.rows");
  declare_operand(kernel, "b", gemm.b, gemm, "params.columns");
  if (gemm.b.dual)
    declare_operand(kernel, "dual", {*gemm.b.dual, gemm.b.outer, gemm.b.k}, gemm, "params.columns");
  plan.limit("the number of tiles", tiles);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * (kernel.shape.threads / 32)});
}

void emit(const FusionGroup& fusion, const GeneralGemmKnobs& knobs, PlanBuilder& plan) {
  add_split_k_steps(plan, fusion, knobs.split_k,
                    [&](const FusionGroup& part) { add_gemm_step(part, knobs, plan); });
}

}  // namespace

constinit const Engine engines::general_gemm = make_engine<GeneralGemmKnobs, emit, resolve_knobs>(
    {.name = "general_gemm", .capability = general_gemm_capability, .knobs = general_gemm_knobs});

}  // namespace kiln
