// The engine of attention/sm90/hopper_wide_attention.cuh.
#include "jit/codegen/occupancy.h"
#include "jit/codegen/wgmma.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/attention/producers.h"

namespace kiln {
namespace {

constexpr Capability wide_attention_capability{
    .kind = FusionKind::attention,
    .architectures = {Arch::sm90a},
    .input_dtypes = {DType::f16, DType::bf16},
    .output_dtypes = {DType::f16, DType::bf16, DType::f32},
};

constexpr Knob wide_attention_knobs[] = {
    knob(&HopperWideAttentionKnobs::tile_n, "n", {32, 64, 32}, changes_bits),
    knob(&HopperWideAttentionKnobs::pack_gqa, "pack", {1, 64}, keeps_bits),
    knob(&HopperWideAttentionKnobs::split_kv, "split", {1, 256}, splits_sum),
    knob(&HopperWideAttentionKnobs::section, "section", {1, 1 << 20}, keeps_bits),
    knob(&HopperWideAttentionKnobs::evict_first, "once", {0, 1}, keeps_bits),
    knob(&HopperWideAttentionKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

constexpr int wide_tile_m = 64, wide_stages = 2;

int wide_shared_bytes(const Attention& attention, int tile_n) {
  const int key_row = 2 * padded(attention.head_size, 64), value_row = 2 * attention.value_size;
  const int queries = wide_tile_m * (key_row + (attention.has(AttentionOp::qv) ? value_row : 0));
  const int handover = 128 * (tile_n + 8) + 1024;
  return queries + wide_stages * tile_n * (key_row + value_row) + 1024 + handover;
}

Unsupported inspect_wide_attention(const FusionGroup& fusion) {
  const Attention attention(fusion);
  if (!attention.is_wide() || attention.value_size % 128 != 0)
    return "it takes only qv or a head size over 256, with v's a multiple of 128";
  return beyond_producers(fusion);
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperWideAttentionKnobs& knobs) {
  const Attention attention(fusion);
  if (Unsupported reason = resolve_tiling(attention, wide_tile_m, knobs.split_kv, knobs.pack_gqa))
    return reason;
  if (attention.value_size / 4 + knobs.tile_n * 3 / 4 + attention.function_registers(knobs.tile_n / 2) > 216)
    return "the tile does not fit in registers";
  return shared_memory_misfit(wide_shared_bytes(attention, knobs.tile_n), gpu);
}

void emit(const FusionGroup& fusion, const HopperWideAttentionKnobs& knobs, PlanBuilder& plan) {
  const Attention attention(fusion);
  const AttentionTiling tiling{knobs.pack_gqa, wide_tile_m / knobs.pack_gqa, knobs.split_kv, knobs.section};
  const DType element = attention.op.operand_dtype;
  const int value_columns = attention.value_size / 2;

  KernelBuilder kernel("attention/sm90/hopper_wide_attention.cuh", "HopperWideAttention");
  kernel.shape = {.grid = {plan.blocks_for(tiling.blocks(attention), 0), 1, 1},
                  .threads = 384,
                  .shared_bytes = wide_shared_bytes(attention, knobs.tile_n),
                  .dependent = knobs.pdl != 0};
  declare_wgmma(kernel, element, knobs.tile_n);
  declare_wgmma(kernel, element, value_columns);
  kernel.type("Element", dtype_name(element));
  kernel.type("ElementP", dtype_name(element));
  kernel.constants(
      {{"warpgroups", 2}, {"tile_m", wide_tile_m}, {"value_columns", value_columns}, {"value_slices", 2}});
  kernel.flag("columns_in_fours", false);
  declare_producers(
      kernel, plan, attention, tiling,
      {knobs.tile_n, wide_stages, 1, *attention.input(AttentionOp::v), false, knobs.evict_first != 0, false});
  declare_attention_inputs(kernel, plan, attention, tiling);
  const AttentionResults results(kernel, plan, attention, tiling.splits, kernel.shape.grid[0] * 8);
  plan.add_step(kernel);
  results.finish(plan);
}

}  // namespace

constinit const Engine engines::hopper_wide_attention =
    make_engine<HopperWideAttentionKnobs, emit, resolve_knobs>({.name = "hopper_wide_attention",
                                                                .capability = wide_attention_capability,
                                                                .knobs = wide_attention_knobs,
                                                                .inspect = inspect_wide_attention});

}  // namespace kiln
