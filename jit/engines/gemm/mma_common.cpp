// What the two products on mma.sync have in common.
#include "jit/engines/gemm/mma_common.h"

#include <utility>

#include "jit/codegen/epilogue.h"
#include "jit/support/format.h"

namespace kiln {

namespace {

bool is_constant(const Operand& operand) {
  return operand.constant && (operand.scales.empty() || operand.scales[0].operand.constant);
}

bool is_constant(const Factor& factor) {
  return is_constant(factor.operand) && (!factor.dual || is_constant(*factor.dual));
}

// Whether its contiguous axis may end within 16 bytes.
bool is_ragged(const Factor& factor) {
  const Expr& extent = (factor.transposed() ? factor.outer : factor.depth).extent;
  return extent.as_constant().value_or(1) * dtype_bits(factor.operand.dtype) % 128 != 0;
}

}  // namespace

void MmaGemmLayout::add_step(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const {
  const Expr tiles = gemm.tiles(tile_m, span());
  kernel.shape.grid[0] = plan.blocks_for(tiles, kernel.resident_blocks);
  kernel.shape.dependent = pdl;
  kernel.constant("tile_m", tile_m);
  kernel.constant("tile_n", tile_n);
  kernel.constant("tile_k", tile_k);
  kernel.size("k", gemm.k());
  render_epilogue(kernel, fusion, gemm.frame);

  const auto declare_side = [&](std::string_view type, const std::string& name, const Operand& operand) {
    const bool is_a = type == "A";
    const Factor& factor = is_a ? gemm.a : gemm.b;
    const Frame frame{gemm.frame.batch, factor.outer, factor.depth};
    const std::string_view outer = is_a ? "params.rows" : "params.columns";
    const std::string format = (is_a ? a : b).render(kernel, name, operand, frame, outer);
    kernel.member(fmt::format(R"(struct {} {{
  static constexpr int extent = {}, span = {};
  static constexpr bool transposed = {}, ragged = {}, constant = {};
{}  static auto data(const Params& params, const Position<batch_axes>& at) {{
    return {};
  }}
}};)",
                              type, is_a ? tile_m : tile_n, is_a ? tile_m : span(), factor.transposed(),
                              is_ragged(factor), is_constant(factor), format,
                              render_view(kernel, name, stored_bytes(operand), frame, outer, "params.k")));
  };
  declare_side("A", "a", gemm.a.operand);
  declare_side("B", "b", gemm.b.operand);
  if (gemm.b.dual) declare_side("Twin", "twin", *gemm.b.dual);

  plan.limit("the depth of the product", gemm.k(), 0, most_depth);
  plan.limit("the number of tiles", tiles);
  add_step_with_reductions(plan, kernel, fusion, kernel.shape.threads / 32);
}

}  // namespace kiln
