// The engine of attention/sm100/sm100_attention.cuh.
#include <bit>

#include "jit/codegen/occupancy.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/attention/producers.h"

namespace kiln {
namespace {

constexpr Knob sm100_attention_knobs[] = {
    knob(&Sm100AttentionKnobs::tile_m, "m", {128, 256, 128}, keeps_bits),
    knob(&Sm100AttentionKnobs::tile_n, "n", {32, 128, 32}, changes_bits),
    knob(&Sm100AttentionKnobs::stages, "stages", {2, 8}, keeps_bits),
    knob(&Sm100AttentionKnobs::pack_gqa, "pack", {1, 256}, keeps_bits),
    knob(&Sm100AttentionKnobs::split_kv, "split", {1, 256}, splits_sum),
    knob(&Sm100AttentionKnobs::schedule, "schedule",
         {HopperAttentionKnobs::one_tile, HopperAttentionKnobs::dynamic}, keeps_bits),
    knob(&Sm100AttentionKnobs::section, "section", {1, 1 << 20}, keeps_bits),
    knob(&Sm100AttentionKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

struct Sm100AttentionSetup {
  static constexpr int producer_registers = 56, consumer_registers = 224;

  Sm100AttentionSetup(const FusionGroup& fusion, int tile_m, int keys, int stages)
      : attention(fusion),
        warpgroups(tile_m / 128),
        tile_n(keys),
        value_columns(padded(attention.value_size, 32)),
        tensor_columns(tile_n + warpgroups * (tile_n / 2 + value_columns)) {
    const int key_row = padded(2 * attention.head_size, 128);
    shared_bytes =
        tile_m * key_row + stages * tile_n * (key_row + padded(2 * attention.value_size, 128)) + 1024;
  }

  Unsupported misfit(const GpuProfile& gpu) const {
    if (tensor_columns > 512) return "S, P and O do not fit in tensor memory";
    // A thread holds two fragments of S, and one of P.
    constexpr int working_registers = 60;
    if (tile_n + tile_n / 4 + working_registers + attention.function_registers(tile_n / 2) >
        consumer_registers)
      return "the tile does not fit in registers";
    return shared_memory_misfit(shared_bytes, gpu);
  }

  Attention attention;
  int warpgroups, tile_n, value_columns, tensor_columns, shared_bytes;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, Sm100AttentionKnobs& knobs) {
  const auto with_keys = [&](int keys) {
    return Sm100AttentionSetup(fusion, knobs.tile_m, keys, knobs.stages);
  };
  int keys = 128;
  while (keys > 32 && with_keys(keys).misfit(gpu)) keys -= 32;
  derive(knobs, knobs.tile_n, keys);
  const Sm100AttentionSetup setup = with_keys(knobs.tile_n);
  if (Unsupported reason = resolve_tiling(setup.attention, knobs.tile_m, knobs.split_kv, knobs.pack_gqa))
    return reason;
  return setup.misfit(gpu);
}

void emit(const FusionGroup& fusion, const Sm100AttentionKnobs& knobs, PlanBuilder& plan) {
  const Sm100AttentionSetup setup(fusion, knobs.tile_m, knobs.tile_n, knobs.stages);
  const AttentionTiling tiling{knobs.pack_gqa, knobs.tile_m / knobs.pack_gqa, knobs.split_kv, knobs.section};
  const Operand& values = *fusion.operands[AttentionOp::v];

  KernelBuilder kernel("attention/sm100/sm100_attention.cuh", "Sm100Attention");
  kernel.needs_family_target = true;
  kernel.shape = {.grid = {plan.blocks_for(tiling.blocks(setup.attention),
                                           knobs.schedule == HopperAttentionKnobs::one_tile ? 0 : 1),
                           1, 1},
                  .threads = 128 * (setup.warpgroups + 1),
                  .shared_bytes = setup.shared_bytes,
                  .dependent = knobs.pdl != 0};
  kernel.type("Element", dtype_name(values.dtype));
  kernel.type("ElementP", dtype_name(values.dtype));
  kernel.constants(
      {{"warpgroups", setup.warpgroups},
       {"tile_m", knobs.tile_m},
       {"value_columns", setup.value_columns},
       {"value_slices", 1},
       {"tensor_columns", static_cast<int>(std::bit_ceil<unsigned>(setup.tensor_columns))},
       {"producer_registers", Sm100AttentionSetup::producer_registers},
       {"consumer_registers", setup.warpgroups == 1 ? 0 : Sm100AttentionSetup::consumer_registers}});
  kernel.flag("columns_in_fours", false);
  declare_producers(
      kernel, plan, setup.attention, tiling,
      {knobs.tile_n, knobs.stages, 1, values, false, false, knobs.schedule == HopperAttentionKnobs::dynamic});
  declare_attention_inputs(kernel, plan, setup.attention, tiling);
  const AttentionResults results(kernel, plan, setup.attention, tiling.splits,
                                 kernel.shape.grid[0] * (knobs.tile_m / 16));
  plan.add_step(kernel);
  results.finish(plan);
}

}  // namespace

constinit const Engine engines::sm100_attention = make_engine<Sm100AttentionKnobs, emit, resolve_knobs>(
    {.name = "sm100_attention",
     .capability = {FusionKind::attention,
                    {Arch::sm100},
                    {DType::f16, DType::bf16},
                    {DType::f16, DType::bf16, DType::f32}},
     .knobs = sm100_attention_knobs,
     .inspect = inspect_tma_attention,
     .is_unproven = true});

}  // namespace kiln
