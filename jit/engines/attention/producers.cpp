// Declares the tensor maps and the pools of pages that attention's producers load from.
#include "jit/engines/attention/producers.h"

#include <numeric>

#include "jit/engines/elementwise/pointwise.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

using In = AttentionOp::Input;

void declare_pool(KernelBuilder& kernel, const std::string& name, const Operand& pool) {
  const auto stride = [&](std::string_view axis, int index) {
    return kernel.stride(fmt::format("{}_{}_stride", name, axis), pool.strides[index]);
  };
  const std::string address = kernel.address(name + "_pool", pool.dtype, pool.location);
  const std::string page = stride("page", 0);
  const std::string token = stride("token", 1);
  const std::string head = stride("head", 2);
  kernel.member(
      fmt::format("static PagePool<Element, {}> {}_pool(const Params& params, int head) {{\n"
                  "  return {{{} + head * {}, {}, {}, static_cast<unsigned>(params.pages)}};\n}}",
                  pool.shape.back().to_string(), name, address, head, page, token));
}

void declare_maps(KernelBuilder& kernel, const Attention& attention, const AttentionTiling& tiling,
                  int tile_n, const Operand& values, bool reads_once) {
  // A block that starts anywhere in a page has no longer pieces in common with all others.
  const bool starts_anywhere = attention.page_size > 0 && attention.has(In::kv_starts);
  const int piece_rows = starts_anywhere ? 1 : std::gcd(tile_n, attention.page_size);
  kernel.constant("piece_rows", piece_rows);
  // On an H100, TMA was the faster in pieces of 4 rows, and took over twice as long in pieces of 1. A lane of
  // the loading warp copies one piece.
  const bool gathers = piece_rows < 4 || tile_n > 32 * piece_rows;
  kernel.flag("gathers", gathers);
  if (gathers) {
    kernel.size("pages", attention.input(In::k)->shape[0]);
    declare_pool(kernel, "k", *attention.input(In::k));
    declare_pool(kernel, "v", *attention.input(In::v));
  }
  kernel.flag("stale_values", attention.has(In::seqlens_kv) || attention.has(In::cu_seqlens_kv));
  for (const auto& [name, which] : {std::pair("q", In::q), {"k", In::k}, {"v", In::v}, {"qv", In::qv}}) {
    if (!attention.has(which)) continue;
    const bool is_query = which == In::q || which == In::qv;
    const Operand& operand = which == In::v ? values : *attention.input(which);
    TensorMapRecipe recipe =
        map_recipe(operand, Attention::frame_of(operand), is_query ? tiling.tile_queries : piece_rows,
                   128 / operand.element_bytes());
    if (is_query) recipe.box[2] = tiling.pack;
    // A stream from memory was 3% faster in whole heads of 256 bytes on an H100, and prefill as much slower.
    if (reads_once && operand.shape.back().as_constant().value() * operand.element_bytes() % 256 == 0)
      recipe.l2_promotion_bytes = 256;
    kernel.tensor_map(name, operand.location, std::move(recipe));
  }
}

}  // namespace

Unsupported inspect_tma_attention(const FusionGroup& fusion) {
  if (Attention(fusion).is_wide()) return "it takes neither qv nor a head size over 256";
  return beyond_producers(fusion);
}

Unsupported beyond_producers(const FusionGroup& fusion) {
  const Attention attention(fusion);
  if (attention.has_fp8_cache()) return "it takes an FP8 cache only under FP8 queries";
  return misaligned_rows({{"q", &*fusion.operands[In::q]},
                          {"k", &*fusion.operands[In::k]},
                          {"v", &*fusion.operands[In::v]},
                          {"qv", attention.input(In::qv)},
                          {"o", fusion.destination(AttentionOp::o)}});
}

void declare_producers(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                       const AttentionTiling& tiling, const Producers& producers) {
  kernel.type("ElementV", dtype_name(producers.values.dtype));
  kernel.constants(
      {{"tile_n", producers.tile_n}, {"stages", producers.stages}, {"q_stages", producers.q_stages}});
  kernel.flag("has_qv", attention.has(In::qv));
  kernel.flag("widens_v", producers.widens_v);
  kernel.flag("keys_read_once", producers.reads_once);
  kernel.flag("dynamic_schedule", producers.dynamic_schedule);
  if (producers.dynamic_schedule)
    kernel.address("tile_counter", DType::i32, add_clear_step(plan, DType::i32, {}).location);
  declare_maps(kernel, attention, tiling, producers.tile_n, producers.values, producers.reads_once);
}

}  // namespace kiln
