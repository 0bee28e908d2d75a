// Declares an operand's tensor maps, and the boxes that a stage takes of them.
#include "jit/engines/gemm/tma_operand.h"

#include <algorithm>

#include "jit/support/format.h"

namespace kiln {
namespace {

// The rows that each of the sharers fetches.
Expr slice_rows(const TmaOperand& side, int tile_k) {
  if (side.factor.transposed()) return tile_k / side.sharers;
  const Expr needed = max(side.factor.outer.extent, 1);
  // The swizzle follows the address, so these slices may start at any row.
  if (side.width) return ceil_div(min(*side.width, needed), side.sharers);
  return min(side.extent / std::max(side.factor.duals(), side.holders) / side.sharers / side.pieces,
             side.sharers == 1 ? needed : ceil_div(needed, 8 * side.sharers) * 8);
}

// Where each part of a concat ends; or the one end of any other operand.
std::vector<Expr> part_ends(const GemmOperand& factor) {
  std::vector<Expr> ends;
  ends.reserve(factor.operand.continuations.size() + 1);
  for (const Continuation& next : factor.operand.continuations) ends.push_back(next.start);
  ends.push_back(factor.outer.extent);
  return ends;
}

}  // namespace

Unsupported operand_misfit(const GemmOperand& factor, int extent, int sharers) {
  const int box = swizzle_columns(factor.operand);
  if (factor.transposed() && extent % box != 0) {
    return fmt::format(
        "a tile of {} is not a multiple of {}, which an operand needs if it is not contiguous along k",
        extent, box);
  }
  if (!factor.operand.continuations.empty()) {
    for (const Expr& end : part_ends(factor)) {
      if (end.as_constant().value() % extent != 0)
        return fmt::format("a tile of {} would span two parts of a concat", extent);
    }
  }
  if ((factor.transposed() ? box : extent) % (8 * sharers) != 0) {
    return fmt::format("a tile of {} cannot be fetched by {} blocks in slices of 8 rows", extent, sharers);
  }
  return std::nullopt;
}

void declare_tma_operand(KernelBuilder& kernel, const TmaOperand& side, const std::vector<Axis>& batch,
                         int tile_k, bool is_resident) {
  const Expr rows = slice_rows(side, tile_k);
  const GemmOperand& factor = side.factor;
  const int box = swizzle_columns(factor.operand);
  const bool transposed = factor.transposed();
  const int span = side.extent / factor.duals();
  const auto declare_map = [&](std::string_view name, const Operand& operand, const Expr& extent) {
    const Axis outer{factor.outer.index, extent};
    const Frame frame{batch, transposed ? factor.k : outer, transposed ? outer : factor.k};
    TensorMapRecipe recipe = map_recipe(operand, frame, rows, box);
    // Memory is read fastest 256 bytes of a row at a time. Where a stage takes only 128, L2 fetches the next
    // stage's with them; elsewhere that cost up to 5% on an H100.
    if (!transposed && tile_k == box) recipe.l2_promotion_bytes = is_resident ? 0 : 256;

    // Rows that straddle L2's lines took 4% less time in halves of them.
    if (!transposed && factor.k.extent.as_constant().value_or(0) % box != 0) recipe.l2_promotion_bytes = 64;
    return kernel.tensor_map(name, operand.location, std::move(recipe));
  };
  const std::vector<Expr> ends = part_ends(factor);
  std::string maps = declare_map(side.map, factor.operand, ends[0]);
  if (factor.dual)
    maps = fmt::format("dual == 0 ? {} : {}", maps, declare_map("dual", *factor.dual, ends[0]));
  std::string part_start = "0";
  for (std::size_t part = 1; const Continuation& next : factor.operand.continuations) {
    const std::string start = next.start.to_string();
    maps = fmt::format("outer >= {} ? {} : {}", start,
                       declare_map(fmt::format("part{}", part), next.operand, ends[part] + next.start * -1),
                       maps);
    part_start = fmt::format("outer >= {0} ? {0} : {1}", start, part_start);
    ++part;
  }

  kernel.member(fmt::format(
      R"(struct {} {{
  using Element = {};
  static constexpr int extent = {}, span = {}, pieces = {}, sharers = {}, batched = {:#b}, scale_run = {}, overlap_unit = {};
  static constexpr bool transposed = {}, constant = {}, evict_first = {};
  static const TensorMap& map(const Params& params, int dual, int outer) {{ return {}; }}
  static int part_start(int outer) {{ return {}; }}
  static int slice_rows(const Params& params) {{ return {}; }}
{}}};)",
      side.type, dtype_name(side.element.value_or(factor.operand.dtype)), side.extent, span, side.pieces,
      side.sharers, batch_mask(factor.operand, batch), side.scale_run, side.overlap_unit, transposed,
      factor.operand.constant && (!factor.dual || factor.dual->constant), side.evict_first, maps, part_start,
      rows.as_constant() ? rows.to_string() : kernel.size(fmt::format("{}_slice_rows", side.map), rows),
      side.more_members));
}

std::string render_scale_address(KernelBuilder& kernel, const std::string& name, const GemmOperand& factor,
                                 const std::vector<Axis>& batch, std::string_view extent,
                                 std::string_view k) {
  if (factor.operand.scales.empty()) return "";
  const auto address = [&](const std::string& prefix, const Operand& operand) {
    return render_scales(kernel, prefix + "_scales", operand.scales[0], {batch, factor.outer, factor.k},
                         extent, k) +
           ".at(outer, k)";
  };
  std::string addresses = address(name, factor.operand);
  if (factor.dual) addresses = fmt::format("dual == 0 ? {} : {}", addresses, address("dual", *factor.dual));
  return fmt::format(
      "  template <class At>\n  static auto scale(const Params& params, const At& at, int dual, int outer, "
      "int k) {{\n    return {};\n  }}\n",
      addresses);
}

}  // namespace kiln
