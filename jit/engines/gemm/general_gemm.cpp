// The engine of gemm/general_gemm.cuh, which takes every product.
#include "jit/engines/engine.h"
#include "jit/engines/epilogue.h"
#include "jit/engines/gemm/product.h"
#include "jit/engines/plan_builder.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr Capability capability{
    .kind = GroupKind::matmul,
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
                  "at.bounds.depth_end")));
}

Objection settle(const Group& group, const GpuProfile& /*gpu*/, Knobs& knobs) {
  const int narrowest = group.twin != nullptr ? 128 : 64;
  knobs.derive("tile", narrowest);
  if (knobs["tile"] < narrowest) return "twin products take a tile of 128";
  return std::nullopt;
}

void emit(const Group& group, const Knobs& knobs, PlanBuilder& plan) {
  const Product product(group);
  const int tile = knobs["tile"];
  const Expr tiles = product.tiles(tile, tile / product.b.twins());
  KernelBuilder kernel("gemm/general_gemm.cuh", "GeneralGemm");
  kernel.shape = {.grid = {plan.blocks_for(tiles, 0), 1, 1},
                  .threads = 256,
                  .shared_bytes = 2 * 16 * (tile + 4) * 4,
                  .dependent = knobs["dependent"] != 0};
  kernel.constant("tile", tile);
  kernel.size("k", product.k());
  render_epilogue(kernel, group, product.frame);
  declare_factor(kernel, "a", product.a, product.frame, "params.rows");
  declare_factor(kernel, "b", product.b, product.frame, "params.columns");
  if (product.b.twin)
    declare_factor(kernel, "twin", {*product.b.twin, product.b.outer, product.b.depth}, product.frame,
                   "params.columns");
  plan.limit("the number of tiles", tiles);
  add_step_with_totals(plan, kernel, group, kernel.shape.threads / 32);
}

}  // namespace

constinit const Engine engines::general_gemm{
    .name = "general_gemm", .capability = capability, .knobs = knob_domains, .settle = settle, .emit = emit};

}  // namespace kiln
