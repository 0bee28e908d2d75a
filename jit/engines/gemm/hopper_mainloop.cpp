// The host's side of gemm/sm90/mainloop.cuh.
#include "jit/engines/gemm/hopper_mainloop.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "jit/codegen/wgmma.h"
#include "jit/engines/gemm/tma_operand.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int promotion_k = 128;
constexpr int largest_cluster = 8;

Unsupported inspect_fp8_operand(const GemmOperand& factor) {
  if (factor.transposed())
    return fmt::format("wgmma needs the {} FP8 operand to be contiguous along k", factor.ordinal());
  const std::vector<Scales>& scales = factor.operand.scales;
  if (scales.size() > 1 || (scales.size() == 1 && scales[0].block_along(factor.k.index) % promotion_k != 0)) {
    return fmt::format("the {} operand's scales change within {} of k", factor.ordinal(), promotion_k);
  }
  return std::nullopt;
}

Unsupported inspect_wgmma_operand(const GemmOperand& factor) {
  if (factor.operand.element_bytes() == 1) return inspect_fp8_operand(factor);
  if (factor.operand.element_bytes() == 4 && factor.transposed())
    return fmt::format("wgmma needs the {} TF32 operand to be contiguous along k", factor.ordinal());
  if (!factor.operand.scales.empty()) return "only FP8 operands take block scales";
  return std::nullopt;
}

// How many neighbouring rows of A, or columns of B, surely share a block scale within `span`; 0 if there are
// no scales. The rows of a group may start anywhere.
int scale_run(const GemmOperand& factor, int span, bool is_aligned) {
  if (factor.operand.scales.empty()) return 0;
  const std::int64_t block = factor.operand.scales[0].block_along(factor.outer.index);
  const int run = is_aligned || block == 0 ? static_cast<int>(std::gcd(block, span)) : 1;
  return run % 8 == 0 ? run : 1;
}

int scale_run_of_a(const HopperMainloop& loop) {
  const Gemm& gemm = loop.gemm;
  return scale_run(gemm.a, loop.tile_m / gemm.a.duals(), !gemm.has_form(GroupedMatmulOp::Form::packed_rows));
}

int scale_run_of_b(const HopperMainloop& loop) {
  return scale_run(loop.gemm.b, std::gcd(loop.tile_n / loop.gemm.b.duals(), loop.wgmma_n()), true);
}

bool has_f32_scales(const GemmOperand& factor) {
  return factor.operand.scales.empty() || factor.operand.scales[0].operand.dtype == DType::f32;
}

// Whether each row or column has its own scale for every promotion, in aligned runs of four along K.
bool has_scales_in_fours(const Gemm& gemm, const GemmOperand& factor, int scale_run) {
  if (scale_run != 1 || !has_f32_scales(gemm.a) || !has_f32_scales(gemm.b)) return false;
  const Scales& scales = factor.operand.scales[0];
  return scales.layout == ScaleLayout::linear && scales.block_along(factor.k.index) == promotion_k &&
         scales.operand.stride(factor.k.index) == 1 && scales.operand.align >= 16 && !factor.dual &&
         gemm.k().as_constant().value_or(1) % (4 * promotion_k) == 0;
}

// Whether the epilogue may run twice for an element.
bool can_repeat(const FusionGroup& fusion) {
  const auto is_in_place = [&](const Placement& store) {
    const int tensor = store.operand.location.tensor;
    return tensor != Location::workspace && fusion.problem->tensors[tensor].alias >= 0;
  };
  return fusion.reductions.empty() && fusion.quantizations.empty() &&
         std::none_of(fusion.stores.begin(), fusion.stores.end(), is_in_place);
}

// A tile that is shifted inside the matrix keeps the alignment of vectors, boxes and runs of scales. 0: it
// stays where it is.
int overlap_unit(const FusionGroup& fusion, const GemmOperand& factor, int scale_run) {
  const Gemm gemm(fusion);
  const bool is_row = factor.outer.index == gemm.frame.row.index;
  if (!can_repeat(fusion) || (is_row && gemm.has_grouped_rows())) return 0;
  const auto is_narrow = [](const Placement& one) { return one.operand.element_bytes() < 2; };
  const bool has_bytes = std::any_of(fusion.stores.begin(), fusion.stores.end(), is_narrow);
  return std::max(scale_run, is_row && !factor.transposed() ? 1 : has_bytes ? 16 : 8);
}

}  // namespace

Unsupported inspect_hopper_gemm(const FusionGroup& fusion) {
  const Gemm gemm(fusion);
  if (Unsupported reason = gemm.beyond_tensor_cores()) return reason;
  if (Unsupported reason = gemm.beyond_tma()) return reason;
  const DType a = gemm.a.operand.dtype;
  const DType b = gemm.b.operand.dtype;
  if (a != b && (dtype_bits(a) != 8 || dtype_bits(b) != 8))
    return fmt::format("wgmma does not multiply {} by {}", dtype_name(a), dtype_name(b));
  if (Unsupported reason = gemm.misaligned_groups()) return reason;
  if (Unsupported reason = inspect_wgmma_operand(gemm.a)) return reason;
  return inspect_wgmma_operand(gemm.b);
}

int least_tile_k(const FusionGroup& fusion) { return swizzle_columns(*fusion.operands[0]); }

int HopperMainloop::stage_extras() const {
  const auto count = [](int extent, int run) { return run == 0 ? 0 : extent / run; };
  const auto scales =
      round_up(count(tile_m, scale_run_of_a(*this)) + count(tile_n, scale_run_of_b(*this)), 2);
  return static_cast<int>(16 + tile_k / promotion_k * scales * 4);
}

// Beside several consumers, a warp has few registers to hold scales in.
int HopperMainloop::scale_warps() const {
  if (!gemm.has_block_scales()) return 0;
  const int held = (has_scales_in_fours(gemm, gemm.a, scale_run_of_a(*this)) ? tile_m : 0) +
                   (has_scales_in_fours(gemm, gemm.b, scale_run_of_b(*this)) ? tile_n : 0);
  return consumers > 1 ? std::clamp(held / 64, 1, 3) : 1;
}

Expr HopperMainloop::width() const {
  const Expr tiles = ceil_div(gemm.n(), tile_n * cluster_n) * cluster_n;
  return max(ceil_div(gemm.n(), tiles * 8) * 8, tile_n - flex);
}

Unsupported HopperMainloop::misfit() const {
  if (tile_k % swizzle_columns(gemm.a.operand) != 0)
    return fmt::format("a stage of {} is a multiple of {} along k", promotes() ? "FP8" : "16-bit operands",
                       swizzle_columns(gemm.a.operand));
  if (wgmma_n() % 8 != 0) return "a tile of FP8 wider than 208 is a multiple of 16";
  if (consumer_rows % 64 != 0)
    return fmt::format("{} warpgroups cannot share {} rows in slabs of 64", consumers, tile_m);
  if (cluster_blocks() > largest_cluster)
    return fmt::format("a cluster has at most {} blocks", largest_cluster);
  if (Unsupported reason = operand_misfit(gemm.a, tile_m / gemm.a.duals(), cluster_n)) return reason;
  if (flex > 0) return 8 % cluster_m == 0 ? Unsupported() : "a flexible tile needs a cluster_m of 1, 2 or 4";
  return operand_misfit(gemm.b, tile_n / gemm.b.duals(), cluster_m);
}

void HopperMainloop::declare(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const {
  kernel.shape.cluster = cluster_blocks();
  kernel.shape.dependent = pdl;
  for (int n = wgmma_n() - flex; n <= wgmma_n(); n += 8)
    declare_wgmma(kernel, gemm.a.operand.dtype, n, gemm.b.operand.dtype);
  if (flex > 0) kernel.size("width", width());

  kernel.flag("promotes", promotes());
  kernel.flag("block_scales", gemm.has_block_scales());
  kernel.flag("f32_scales", has_f32_scales(gemm.a) && has_f32_scales(gemm.b));
  kernel.constants({{"tile_m", tile_m},
                    {"tile_n", tile_n},
                    {"tile_k", tile_k},
                    {"wgmma_n", wgmma_n()},
                    {"partial_sums", partial_sums()},
                    {"stages", stages},
                    {"consumers", consumers},
                    {"consumer_rows", consumer_rows},
                    {"cluster_m", cluster_m},
                    {"cluster_n", cluster_n},
                    {"split_k", split_k},
                    {"scale_warps", scale_warps()}});

  const bool is_piecewise = gemm.has_grouped_rows() && cluster_n == 1 && !gemm.a.transposed();
  const int a_run = scale_run_of_a(*this), b_run = scale_run_of_b(*this);
  const auto scales_of = [&](const std::string& name, const GemmOperand& factor, int run,
                             std::string_view extent) {
    return fmt::format("  static constexpr bool scales_in_fours = {};\n",
                       has_scales_in_fours(gemm, factor, run)) +
           render_scale_address(kernel, name, factor, gemm.frame.batch, extent, "params.k");
  };
  declare_tma_operand(
      kernel,
      {gemm.a, "A", "a", tile_m, cluster_n, a_run, overlap_unit(fusion, gemm.a, a_run), evict_first == 1,
       is_piecewise ? tile_m / 32 : 1, scales_of("a", gemm.a, a_run, "params.gemm_rows")},
      gemm.frame.batch, tile_k, evict_first == 2);
  TmaOperand b{gemm.b,
               "B",
               "b",
               tile_n,
               cluster_m,
               b_run,
               overlap_unit(fusion, gemm.b, b_run),
               evict_first == 2,
               1,
               scales_of("b", gemm.b, b_run, "params.gemm_columns")};
  if (flex > 0) b.width = width();
  declare_tma_operand(kernel, b, gemm.frame.batch, tile_k, evict_first == 1);
  kernel.member(render_extents(kernel, "gemm_", gemm.frame));
  kernel.size("k", gemm.k());
  kernel.size("raster_group", raster_group);
  plan.limit("the GEMM's k", gemm.k(), 1);
  plan.limit("the number of tiles", clusters() * cluster_blocks());
}

}  // namespace kiln
