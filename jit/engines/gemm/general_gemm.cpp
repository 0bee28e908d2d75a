// The engine of gemm/general_gemm.cuh, which takes every product.
#include "jit/codegen/epilogue.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/gemm.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr Capability capability{
    .kind = FusionKind::matmul,
    .architectures = every_architecture,
    .input_dtypes = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2, DType::e2m1},
    .output_dtypes = scalar_dtypes,
};

constexpr Knob knob_domains[] = {{"tile", Knob::derived, 64, 128, 64}, {"dependent", 1, 0, 1}};

void declare_factor(KernelBuilder& kernel, const std::string& name, const Factor& factor, const Frame& frame,
                    std::string_view outer) {
  kernel.flag(name + "_transposed", factor.transposed());
  kernel.member(fmt::format(
      "static auto {}(const Params& params, const Position<batch_axes>& at) {{\n  return {};\n}}", name,
      render_view(kernel, name, factor.operand, {frame.batch, factor.outer, factor.depth}, outer,
                  "at.bounds.k_end")));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& /*gpu*/, Knobs& knobs) {
  const int narrowest = fusion.dual != nullptr ? 128 : 64;
  knobs.derive("tile", narrowest);
  if (knobs["tile"] < narrowest) return "twin products take a tile of 128";
  return std::nullopt;
}

void emit(const FusionGroup& fusion, const Knobs& knobs, PlanBuilder& plan) {
  const Gemm gemm(fusion);
  const int tile = knobs["tile"];
  const Expr tiles = gemm.tiles(tile, tile / gemm.b.twins());
  KernelBuilder kernel("gemm/general_gemm.cuh", "GeneralGemm");
  kernel.shape = {.grid = {plan.blocks_for(tiles, 0), 1, 1},
                  .threads = 256,
                  .shared_bytes = 2 * 16 * (tile + 4) * 4,
                  .dependent = knobs["dependent"] != 0};
  kernel.constant("tile", tile);
  kernel.size("k", gemm.k());
  render_epilogue(kernel, fusion, gemm.frame);
  declare_factor(kernel, "a", gemm.a, gemm.frame, "params.rows");
  declare_factor(kernel, "b", gemm.b, gemm.frame, "params.columns");
  if (gemm.b.dual)
    declare_factor(kernel, "twin", {*gemm.b.dual, gemm.b.outer, gemm.b.depth}, gemm.frame, "params.columns");
  plan.limit("the number of tiles", tiles);
  add_step_with_reductions(plan, kernel, fusion, kernel.shape.threads / 32);
}

}  // namespace

constinit const Engine engines::general_gemm{.name = "general_gemm",
                                             .capability = capability,
                                             .knobs = knob_domains,
                                             .resolve_knobs = resolve_knobs,
                                             .emit = emit};

}  // namespace kiln
