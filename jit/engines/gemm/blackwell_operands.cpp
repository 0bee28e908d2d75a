// Which formats Blackwell's tensor cores take, and how their scales travel.
#include "jit/engines/gemm/blackwell_operands.h"

#include <algorithm>

#include "jit/engines/gemm/tma_operand.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int stage_row_bytes = 128;
constexpr int chunk_rows = 128, chunk_blocks = 4;

// 0 without scales.
int scale_block(const GemmOperand& factor) {
  const std::vector<Scales>& scales = factor.operand.scales;
  return scales.empty() ? 0 : static_cast<int>(scales[0].block_along(factor.k.index));
}

int k_chunks(const Gemm& gemm) {
  const int stage_k = stage_row_bytes * 8 / dtype_bits(gemm.a.operand.dtype);
  return gemm.has_block_scales() ? stage_k / (chunk_blocks * scale_block(gemm.a)) : 0;
}

bool has_native_format(const GemmOperand& factor) {
  const Operand& operand = factor.operand;
  const bool is_fp4 = operand.dtype == DType::e2m1;
  if (operand.scales.empty()) return !is_fp4;
  const DType scale = operand.scales[0].operand.dtype;
  const std::int64_t block = operand.scales[0].block_along(factor.k.index);
  const bool is_mx = scale == DType::e8m0 && block == 32 && is_narrow(factor);
  return operand.scales.size() == 1 && (is_mx || (scale == DType::e4m3 && block == 16 && is_fp4));
}

// The bytes of a chunk that lie together, aligned, in these scales. Tiles start at multiples of `start_unit`.
int scale_piece(const Scales& scales, const GemmOperand& factor, int start_unit) {
  // A word past the last block would be padding, or another row's.
  if (factor.k.extent.as_constant().value_or(1) % (chunk_blocks * scale_block(factor)) != 0) return 1;
  const int align = scales.operand.align;
  if (align < chunk_blocks) return 1;
  if (scales.layout == ScaleLayout::linear)
    return scales.operand.stride(factor.k.index) == 1 ? chunk_blocks : 1;
  if (scales.line_axis() != factor.outer.index || scales.operand.stride(-1) != 1) return 1;
  return align >= 16 && start_unit % chunk_rows == 0 ? 16 : chunk_blocks;
}

int scale_piece(const GemmOperand& factor, int start_unit) {
  if (factor.operand.scales.empty()) return 0;
  const int piece = scale_piece(factor.operand.scales[0], factor, start_unit);
  return factor.dual ? std::min(piece, scale_piece(factor.dual->scales[0], factor, start_unit)) : piece;
}

// TMA loads FP4 as bytes.
GemmOperand as_loaded(GemmOperand factor) {
  if (factor.operand.dtype == DType::e2m1) factor.k.extent = ceil_div(factor.k.extent, 2);
  factor.operand = stored_bytes(factor.operand);
  if (factor.dual) factor.dual = stored_bytes(*factor.dual);
  return factor;
}

}  // namespace

Unsupported inspect_blackwell_operands(const FusionGroup& fusion) {
  const Gemm gemm(fusion);
  if (Unsupported reason = gemm.beyond_tma()) return reason;
  if (Unsupported reason = inspect_tensor_core_operands(fusion)) return reason;
  const DType a = gemm.a.operand.dtype, b = gemm.b.operand.dtype;
  if (dtype_bits(a) != dtype_bits(b))
    return fmt::format("it does not multiply {} by {}", dtype_name(a), dtype_name(b));
  if (!has_native_format(gemm.a) || !has_native_format(gemm.b) || scale_block(gemm.a) != scale_block(gemm.b))
    return "scales along k must be those of MXFP8, MXFP4 or NVFP4, on both operands alike";
  return std::nullopt;
}

int BlackwellOperands::scale_chunks() const {
  return k_chunks(gemm) * static_cast<int>(ceil_div(tile_m, chunk_rows) + ceil_div(tile_n, chunk_rows));
}

int BlackwellOperands::stage_bytes() const {
  return (tile_m + tile_n / blocks) * stage_row_bytes + scale_chunks() * chunk_rows * chunk_blocks + 16;
}

Unsupported BlackwellOperands::misfit() const {
  if (Unsupported reason = operand_misfit(as_loaded(gemm.a), tile_m, 1)) return reason;
  return operand_misfit(as_loaded(gemm.b), tile_n / std::max(gemm.b.duals(), blocks), 1);
}

void BlackwellOperands::declare(KernelBuilder& kernel, PlanBuilder& plan) const {
  const GemmOperand a = as_loaded(gemm.a), b = as_loaded(gemm.b);
  const int tile_k = swizzle_columns(a.operand);
  kernel.needs_family_target = true;
  kernel.flag("block_scales", gemm.has_block_scales());
  kernel.constants({{"tile_m", tile_m},
                    {"tile_n", tile_n},
                    {"tile_k", tile_k},
                    {"cluster_m", 1},
                    {"cluster_n", 1},
                    {"split_k", 1},
                    {"scale_block", scale_block(gemm.a)},
                    {"k_chunks", k_chunks(gemm)}});

  int a_piece = scale_piece(gemm.a, gemm.has_form(GroupedMatmulOp::Form::packed_rows) ? 1 : tile_m);
  int b_piece = scale_piece(gemm.b, span());
  // One arrival cannot cover both copies and ordinary stores.
  if (a_piece == 1 || b_piece == 1) a_piece = b_piece = 1;
  const auto scales = [&](const std::string& name, const GemmOperand& factor, std::string_view extent,
                          int piece) {
    return fmt::format("  static constexpr int scale_piece = {};\n", piece) +
           render_scale_address(kernel, name, factor, gemm.frame.batch, extent,
                                factor.operand.dtype == DType::e2m1 ? "2 * params.k" : "params.k");
  };
  declare_tma_operand(kernel,
                      {.factor = a,
                       .type = "A",
                       .map = "a",
                       .extent = tile_m,
                       .pieces = gemm.has_grouped_rows() && !a.transposed() ? tile_m / 32 : 1,
                       .more_members = scales("a", gemm.a, "params.gemm_rows", a_piece),
                       .element = gemm.a.operand.dtype},
                      gemm.frame.batch, tile_k, false);
  declare_tma_operand(kernel,
                      {.factor = b,
                       .type = "B",
                       .map = "b",
                       .extent = tile_n,
                       .more_members = scales("b", gemm.b, "params.gemm_columns", b_piece),
                       .holders = blocks,
                       .element = gemm.b.operand.dtype},
                      gemm.frame.batch, tile_k, false);
  kernel.member(render_extents(kernel, "gemm_", gemm.frame));
  kernel.size("k", a.k.extent);
  plan.limit("the GEMM's k", gemm.k(), 1, most_k);
  plan.limit("the number of tiles", tiles() * blocks);
}

}  // namespace kiln
