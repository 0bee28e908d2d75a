// The host's side of gemm/hopper_mainloop.cuh.
#include "jit/engines/gemm/hopper_mainloop.h"

#include <utility>

#include "jit/engines/wgmma.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr int box_columns = 64;     // 128 bytes: one swizzle
constexpr int most_batch_axes = 3;  // a tensor map has five axes
constexpr int largest_cluster = 8;

Objection inspect_factor(const Factor& factor, std::string_view which) {
  if (factor.operand.align < 16) {
    return fmt::format(
        "TMA needs an address and strides that are multiples of 16 bytes, and the {} operand's alignment is "
        "{}",
        which, factor.operand.align);
  }
  if (!factor.transposed() && factor.operand.stride(factor.depth.index) != 1) {
    return fmt::format("TMA needs a stride of 1 along the {} operand's rows or columns", which);
  }
  return std::nullopt;
}

Objection factor_misfit(const Factor& factor, int extent, int sharers) {
  if (factor.transposed() && extent % box_columns != 0) {
    return fmt::format(
        "a tile of {} is not a multiple of {}, which an operand needs if it is not contiguous along k",
        extent, box_columns);
  }
  if ((factor.transposed() ? box_columns : extent) % (8 * sharers) != 0) {
    return fmt::format("a tile of {} cannot be fetched by {} blocks in slices of 8 rows", extent, sharers);
  }
  return std::nullopt;
}

// `read_once`: no other tile needs this operand's data, so it should not push anything out of L2.
void declare_factor(KernelBuilder& kernel, std::string_view type, std::string_view map, const Factor& factor,
                    const std::vector<Axis>& batch, int extent, int tile_k, int sharers, bool read_once) {
  const bool transposed = factor.transposed();
  const Frame frame{batch, transposed ? factor.depth : factor.outer,
                    transposed ? factor.outer : factor.depth};
  const int span = extent / factor.twins();
  const auto declare_map = [&](std::string_view name, const Operand& operand) {
    TensorMapRecipe recipe = map_recipe(operand, frame, (transposed ? tile_k : span) / sharers, box_columns);
    // Memory is read fastest 256 bytes of a row at a time. Where a stage takes only 128, L2 fetches the next
    // stage's with them; elsewhere that cost up to 5% on an H100.
    if (!transposed && tile_k == box_columns) recipe.l2_promotion_bytes = 256;
    return kernel.tensor_map(name, operand.location, std::move(recipe));
  };
  std::string maps = declare_map(map, factor.operand);
  if (factor.twin) maps = fmt::format("twin == 0 ? {} : {}", maps, declare_map("twin", *factor.twin));

  int batched = 0;
  for (std::size_t i = 0; i < batch.size(); ++i)
    batched |= (factor.operand.stride(batch[i].index) != 0 ? 1 : 0) << i;
  kernel.member(fmt::format(R"(struct {} {{
  static constexpr int extent = {}, span = {}, sharers = {}, batched = {:#b};
  static constexpr bool transposed = {}, constant = {}, read_once = {};
  static const TensorMap& map(const Params& params, int twin) {{ return {}; }}
}};)",
                            type, extent, span, sharers, batched, transposed,
                            factor.operand.constant && (!factor.twin || factor.twin->constant), read_once,
                            maps));
}

}  // namespace

Objection inspect_hopper_product(const Group& group) {
  const Product product(group);
  if (product.frame.batch.size() > most_batch_axes)
    return fmt::format("TMA takes at most {} batch axes", most_batch_axes);
  if (product.grouping || product.a.operand.dtype != product.b.operand.dtype ||
      !product.a.operand.scales.empty() || !product.b.operand.scales.empty())
    return "it takes no groups, block scales or mixed operands";
  if (product.k() == 0) return "the depth is 0";
  const bool in_order = product.frame.column.index == -1;
  if (Objection objection = inspect_factor(product.a, in_order ? "first" : "second")) return objection;
  return inspect_factor(product.b, in_order ? "second" : "first");
}

HopperMainloop::HopperMainloop(Product oriented, const Knobs& knobs, bool pingpong, int depth_parts)
    : product(std::move(oriented)),
      tile_m(knobs["m"]),
      tile_n(knobs["n"]),
      tile_k(knobs["k"]),
      stages(knobs["stages"]),
      groups(knobs["groups"]),
      group_rows(pingpong ? tile_m : tile_m / groups),
      cluster_m(knobs["cluster_m"]),
      cluster_n(knobs["cluster_n"]),
      split(depth_parts) {}

Objection HopperMainloop::misfit() const {
  if (group_rows % 64 != 0)
    return fmt::format("{} warpgroups cannot share {} rows in slabs of 64", groups, tile_m);
  if (cluster_blocks() > largest_cluster)
    return fmt::format("a cluster has at most {} blocks", largest_cluster);
  if (Objection objection = factor_misfit(product.a, tile_m / product.a.twins(), cluster_n)) return objection;
  return factor_misfit(product.b, tile_n / product.b.twins(), cluster_m);
}

void HopperMainloop::declare(KernelBuilder& kernel, const Knobs& knobs, PlanBuilder& plan) const {
  kernel.shape.cluster = cluster_blocks();
  kernel.shape.dependent = knobs["dependent"] != 0;
  kernel.type("Element", dtype_name(product.a.operand.dtype));
  declare_wgmma(kernel, product.a.operand.dtype, tile_n);
  for (const auto& [name, value] : {std::pair("tile_m", tile_m),
                                    {"tile_n", tile_n},
                                    {"tile_k", tile_k},
                                    {"stages", stages},
                                    {"groups", groups},
                                    {"group_rows", group_rows},
                                    {"cluster_m", cluster_m},
                                    {"cluster_n", cluster_n},
                                    {"split", split}}) {
    kernel.constant(name, value);
  }

  declare_factor(kernel, "A", "a", product.a, product.frame.batch, tile_m, tile_k, cluster_n,
                 knobs["once"] == 1);
  declare_factor(kernel, "B", "b", product.b, product.frame.batch, tile_n, tile_k, cluster_m,
                 knobs["once"] == 2);
  kernel.member(render_extents(kernel, "product_", product.frame));
  kernel.size("k", product.k());
  kernel.size("band", knobs["band"]);
  plan.limit("the depth of the product", product.k(), 1);
  plan.limit("the number of tiles", clusters() * cluster_blocks());
}

}  // namespace kiln
