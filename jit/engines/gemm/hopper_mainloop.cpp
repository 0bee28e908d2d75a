// The host's side of gemm/sm90/mainloop.cuh.
#include "jit/engines/gemm/hopper_mainloop.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "jit/codegen/wgmma.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int swizzle_bytes = 128;
constexpr int promotion_k = 128;
constexpr int largest_cluster = 8;

int box_columns(const Operand& operand) { return swizzle_bytes / operand.element_bytes(); }

Unsupported inspect_fp8_operand(const GemmOperand& factor) {
  if (factor.transposed())
    return fmt::format("wgmma needs the {} FP8 operand to be contiguous along k", factor.ordinal());
  const std::vector<Scales>& scales = factor.operand.scales;
  if (scales.size() > 1 || (scales.size() == 1 && scales[0].block_along(factor.k.index) % promotion_k != 0)) {
    return fmt::format("the {} operand's scales change within {} of k", factor.ordinal(), promotion_k);
  }
  return std::nullopt;
}

Unsupported inspect_wgmma_operand(const Gemm& gemm, const GemmOperand& factor) {
  if (factor.operand.element_bytes() == 1) {
    if (Unsupported reason = inspect_fp8_operand(factor)) return reason;
  } else if (!factor.operand.scales.empty()) {
    return "only FP8 operands take block scales";
  }
  if (gemm.has_form(GroupedMatmulOp::Form::packed_k) && !factor.transposed())
    return fmt::format("TMA cannot start a group within a row, and the {} operand is contiguous along k",
                       factor.ordinal());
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

// A function that points to the scale of an element.
std::string render_scale_address(KernelBuilder& kernel, const std::string& name, const GemmOperand& factor,
                                 const std::vector<Axis>& batch, std::string_view extent) {
  if (factor.operand.scales.empty()) return "";
  const auto address = [&](const std::string& prefix, const Operand& operand) {
    return render_scales(kernel, prefix + "_scales", operand.scales[0], {batch, factor.outer, factor.k},
                         extent, "params.k") +
           ".at(outer, k)";
  };
  std::string addresses = address(name, factor.operand);
  if (factor.dual) addresses = fmt::format("dual == 0 ? {} : {}", addresses, address("dual", *factor.dual));
  return fmt::format(
      "  template <class At>\n  static auto scale(const Params& params, const At& at, int dual, int outer, "
      "int k) {{\n    return {};\n  }}\n",
      addresses);
}

Unsupported operand_misfit(const GemmOperand& factor, int extent, int sharers) {
  const int box = box_columns(factor.operand);
  if (factor.transposed() && extent % box != 0) {
    return fmt::format(
        "a tile of {} is not a multiple of {}, which an operand needs if it is not contiguous along k",
        extent, box);
  }
  if ((factor.transposed() ? box : extent) % (8 * sharers) != 0) {
    return fmt::format("a tile of {} cannot be fetched by {} blocks in slices of 8 rows", extent, sharers);
  }
  return std::nullopt;
}

// A or B, as the main loop takes it.
struct Side {
  const GemmOperand& factor;
  std::string_view type, map, whole_extent;
  int extent;   // in a tile
  int sharers;  // the blocks that fetch it together
  int scale_run;
  int overlap_unit;
  bool evict_first;  // no other tile needs its data, so it should not push anything out of L2
  int pieces = 1;    // of a tile's rows, which are fetched only if they are live
};

// The rows that each of the sharers fetches. The swizzle repeats every 8.
Expr slice_rows(const Side& side, int tile_k) {
  if (side.factor.transposed()) return tile_k / side.sharers;
  const Expr needed = max(side.factor.outer.extent, 1);
  return min(side.extent / side.factor.duals() / side.sharers / side.pieces,
             side.sharers == 1 ? needed : ceil_div(needed, 8 * side.sharers) * 8);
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

// `is_resident`: the other side is read once, so this one stays in L2.
void declare_side(KernelBuilder& kernel, const Side& side, const std::vector<Axis>& batch, int tile_k,
                  bool is_resident) {
  const Expr rows = slice_rows(side, tile_k);
  const GemmOperand& factor = side.factor;
  const int box = box_columns(factor.operand);
  const bool transposed = factor.transposed();
  const Frame frame{batch, transposed ? factor.k : factor.outer, transposed ? factor.outer : factor.k};
  const int span = side.extent / factor.duals();
  const auto declare_map = [&](std::string_view name, const Operand& operand) {
    TensorMapRecipe recipe = map_recipe(operand, frame, rows, box);
    // Memory is read fastest 256 bytes of a row at a time. Where a stage takes only 128, L2 fetches the next
    // stage's with them; elsewhere that cost up to 5% on an H100.
    if (!transposed && tile_k == box) recipe.l2_promotion_bytes = is_resident ? 0 : 256;

    // Rows that straddle L2's lines took 4% less time in halves of them.
    if (!transposed && factor.k.extent.as_constant().value_or(0) % box != 0) recipe.l2_promotion_bytes = 64;
    return kernel.tensor_map(name, operand.location, std::move(recipe));
  };
  std::string maps = declare_map(side.map, factor.operand);
  if (factor.dual) maps = fmt::format("dual == 0 ? {} : {}", maps, declare_map("dual", *factor.dual));

  kernel.member(fmt::format(
      R"(struct {} {{
  using Element = {};
  static constexpr int extent = {}, span = {}, pieces = {}, sharers = {}, batched = {:#b}, scale_run = {}, overlap_unit = {};
  static constexpr bool transposed = {}, constant = {}, evict_first = {};
  static const TensorMap& map(const Params& params, int dual) {{ return {}; }}
  static int slice_rows(const Params& params) {{ return {}; }}
{}}};)",
      side.type, dtype_name(factor.operand.dtype), side.extent, span, side.pieces, side.sharers,
      batch_mask(factor.operand, batch), side.scale_run, side.overlap_unit, transposed,
      factor.operand.constant && (!factor.dual || factor.dual->constant), side.evict_first, maps,
      rows.as_constant() ? rows.to_string() : kernel.size(fmt::format("{}_slice_rows", side.map), rows),
      render_scale_address(kernel, std::string(side.map), factor, batch, side.whole_extent)));
}

}  // namespace

Unsupported inspect_hopper_gemm(const FusionGroup& fusion) {
  const Gemm gemm(fusion);
  if (Unsupported reason = gemm.beyond_tma()) return reason;
  const DType a = gemm.a.operand.dtype;
  const DType b = gemm.b.operand.dtype;
  if (a != b && (dtype_bits(a) != 8 || dtype_bits(b) != 8))
    return fmt::format("wgmma does not multiply {} by {}", dtype_name(a), dtype_name(b));
  if (gemm.has_form(GroupedMatmulOp::Form::packed_rows) && gemm.a.transposed())
    return "TMA cannot start a group within a row, and the first operand is contiguous along m";
  if (Unsupported reason = inspect_wgmma_operand(gemm, gemm.a)) return reason;
  return inspect_wgmma_operand(gemm, gemm.b);
}

int least_tile_k(const FusionGroup& fusion) { return box_columns(*fusion.operands[0]); }

int HopperMainloop::stage_extras() const {
  const auto count = [](int extent, int run) { return run == 0 ? 0 : extent / run; };
  const auto scales =
      round_up(count(tile_m, scale_run_of_a(*this)) + count(tile_n, scale_run_of_b(*this)), 2);
  return static_cast<int>(16 + tile_k / promotion_k * scales * 4);
}

Unsupported HopperMainloop::misfit() const {
  if (tile_k % box_columns(gemm.a.operand) != 0) return "a stage of FP8 is a multiple of 128 along k";
  if (wgmma_n() % 8 != 0) return "a tile of FP8 wider than 208 is a multiple of 16";
  if (consumer_rows % 64 != 0)
    return fmt::format("{} warpgroups cannot share {} rows in slabs of 64", consumers, tile_m);
  if (cluster_blocks() > largest_cluster)
    return fmt::format("a cluster has at most {} blocks", largest_cluster);
  if (Unsupported reason = operand_misfit(gemm.a, tile_m / gemm.a.duals(), cluster_n)) return reason;
  return operand_misfit(gemm.b, tile_n / gemm.b.duals(), cluster_m);
}

void HopperMainloop::declare(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const {
  kernel.shape.cluster = cluster_blocks();
  kernel.shape.dependent = pdl;
  declare_wgmma(kernel, gemm.a.operand.dtype, wgmma_n(), gemm.b.operand.dtype);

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
                    {"split_k", split_k}});

  const bool is_piecewise = gemm.has_grouped_rows() && cluster_n == 1 && !gemm.a.transposed();
  declare_side(
      kernel,
      {gemm.a, "A", "a", "params.gemm_rows", tile_m, cluster_n, scale_run_of_a(*this),
       overlap_unit(fusion, gemm.a, scale_run_of_a(*this)), evict_first == 1, is_piecewise ? tile_m / 32 : 1},
      gemm.frame.batch, tile_k, evict_first == 2);
  declare_side(kernel,
               {gemm.b, "B", "b", "params.gemm_columns", tile_n, cluster_m, scale_run_of_b(*this),
                overlap_unit(fusion, gemm.b, scale_run_of_b(*this)), evict_first == 2},
               gemm.frame.batch, tile_k, evict_first == 1);
  kernel.member(render_extents(kernel, "gemm_", gemm.frame));
  kernel.size("k", gemm.k());
  kernel.size("raster_group", raster_group);
  plan.limit("the GEMM's k", gemm.k(), 1);
  plan.limit("the number of tiles", clusters() * cluster_blocks());
}

}  // namespace kiln
