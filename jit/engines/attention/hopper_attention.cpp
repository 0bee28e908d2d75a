// The engine of attention/sm90/hopper_attention.cuh.
#include <algorithm>

#include "jit/codegen/occupancy.h"
#include "jit/codegen/wgmma.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/attention/functions.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/attention/producers.h"
#include "jit/engines/elementwise/pointwise.h"
#include "jit/engines/engine.h"

namespace kiln {
namespace {

using In = AttentionOp::Input;

constexpr Capability hopper_attention_capability{
    .kind = FusionKind::attention,
    .architectures = {Arch::sm90a},
    .input_dtypes = {DType::f16, DType::bf16, DType::e4m3},
    .output_dtypes = {DType::f16, DType::bf16, DType::f32},
};

constexpr Knob hopper_attention_knobs[] = {
    knob(&HopperAttentionKnobs::tile_m, "m", {64, 192, 64}, keeps_bits),
    knob(&HopperAttentionKnobs::tile_n, "n", {32, 256, 16}, changes_bits),
    knob(&HopperAttentionKnobs::stages, "stages", {2, 8}, keeps_bits),
    knob(&HopperAttentionKnobs::q_stages, "q_stages", {1, 2}, keeps_bits),
    knob(&HopperAttentionKnobs::overlap, "overlap", {0, 1}, keeps_bits),
    knob(&HopperAttentionKnobs::widen, "widen", {0, 1}, keeps_bits),
    knob(&HopperAttentionKnobs::pack_gqa, "pack", {1, 192}, keeps_bits),
    knob(&HopperAttentionKnobs::split_kv, "split", {1, 256}, splits_sum),
    knob(&HopperAttentionKnobs::schedule, "schedule",
         {HopperAttentionKnobs::one_tile, HopperAttentionKnobs::dynamic}, keeps_bits),
    knob(&HopperAttentionKnobs::section, "section", {1, 1 << 20}, keeps_bits),
    knob(&HopperAttentionKnobs::evict_first, "once", {0, 1}, keeps_bits),
    knob(&HopperAttentionKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

// What a consumer thread needs beside its operands and accumulators.
constexpr int forward_working_registers = 28;

struct HopperAttentionSetup {
  HopperAttentionSetup(const FusionGroup& fusion, const GpuProfile& gpu, const HopperAttentionKnobs& knobs)
      : attention(fusion),
        warpgroups(knobs.tile_m / 64),
        tile_n(knobs.tile_n),
        value_columns(padded(attention.value_size, 32)),
        is_fp8(fusion.operands[0]->element_bytes() == 1),
        widens_v(is_fp8 && knobs.widen == 0) {
    const int key_row = padded(attention.head_size * (is_fp8 ? 1 : 2), 128);
    const int stage_row =
        key_row + padded(2 * attention.value_size, 128) + (widens_v ? padded(attention.value_size, 128) : 0);
    shared_bytes = knobs.q_stages * knobs.tile_m * key_row + knobs.stages * tile_n * stage_row +
                   padded(4 * warpgroups * (stages_bias() ? staged_bias_bytes(16, tile_n) : 0) + 512, 1024);
    needed_registers = tile_n / 2 + (knobs.overlap == 1 ? 2 : 1) * tile_n / 4 + value_columns / 2 +
                       forward_working_registers + attention.in_place_function_registers(tile_n / 2);

    // A lone warpgroup cannot hide its own latencies, so it shares the SM if it can.
    resident_blocks =
        warpgroups == 1 && shared_bytes <= shared_bytes_per_block(gpu, 2) && needed_registers <= 200 ? 2 : 1;
    const int at_launch = registers_per_thread(resident_blocks * threads());
    // Widening FP8 values takes what the consumer warpgroups can spare.
    const int spare =
        (at_launch * (warpgroups + 1) - static_cast<int>(round_up(needed_registers, 8)) * warpgroups) / 8 * 8;
    producer_registers = std::clamp(widens_v || warpgroups == 1 ? spare : 0, warpgroups == 3 ? 32 : 40, 56);

    consumer_registers =
        at_launch == 255 ? 0 : (at_launch * (warpgroups + 1) - producer_registers) / warpgroups / 8 * 8;
  }

  bool stages_bias() const { return attention.stageable_bias() != nullptr; }
  int threads() const { return 128 * (warpgroups + 1); }
  int spare_registers() const {
    return (consumer_registers == 0 ? 255 : consumer_registers) - needed_registers;
  }

  Attention attention;
  int warpgroups, tile_n, value_columns;
  bool is_fp8;
  bool widens_v;  // within the kernel
  int shared_bytes, resident_blocks;
  int needed_registers, producer_registers;
  int consumer_registers;  // 0: there are enough at launch
};

// On an H100 it gained up to 13% with two warpgroups. Three hide each other's softmax, and so do the longer
// GEMMs of heads over 128.
bool gains_from_overlap(const FusionGroup& fusion, const GpuProfile& gpu, HopperAttentionKnobs knobs) {
  knobs.overlap = 1;
  const HopperAttentionSetup setup(fusion, gpu, knobs);
  return setup.warpgroups == 2 && setup.spare_registers() >= 0 &&
         setup.attention.head_size <= (setup.is_fp8 ? 256 : 128);
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperAttentionKnobs& knobs) {
  derive(knobs, knobs.overlap, gains_from_overlap(fusion, gpu, knobs) ? 1 : 0);
  const HopperAttentionSetup setup(fusion, gpu, knobs);
  if (knobs.widen != 0 && (!setup.is_fp8 || setup.attention.page_size > 0))
    return "only FP8 values that are not paged can be widened beforehand";
  if (Unsupported reason = resolve_tiling(setup.attention, knobs.tile_m, knobs.split_kv, knobs.pack_gqa))
    return reason;
  if (setup.spare_registers() < 0) return "the tile does not fit in registers";
  return shared_memory_misfit(setup.shared_bytes, gpu);
}

void emit(const FusionGroup& fusion, const HopperAttentionKnobs& knobs, PlanBuilder& plan) {
  const HopperAttentionSetup setup(fusion, plan.gpu, knobs);
  const AttentionTiling tiling{knobs.pack_gqa, knobs.tile_m / knobs.pack_gqa, knobs.split_kv, knobs.section};
  const Expr tiles = tiling.blocks(setup.attention);
  const DType element = fusion.operands[0]->dtype;
  const Operand values = knobs.widen != 0
                             ? add_conversion_step(plan, fusion, *fusion.operands[In::v], DType::f16)
                             : *fusion.operands[In::v];

  KernelBuilder kernel("attention/sm90/hopper_attention.cuh", "HopperAttention");
  kernel.shape = {
      .grid = {plan.blocks_for(tiles,
                               knobs.schedule == HopperAttentionKnobs::one_tile ? 0 : setup.resident_blocks),
               1, 1},
      .threads = setup.threads(),
      .shared_bytes = setup.shared_bytes,
      .dependent = knobs.pdl != 0};
  kernel.resident_blocks = setup.resident_blocks;
  declare_wgmma(kernel, element, setup.tile_n);
  const DType element_p = setup.is_fp8 ? DType::f16 : element;
  declare_wgmma(kernel, element_p, setup.value_columns);
  kernel.type("ElementP", dtype_name(element_p));
  kernel.type("Element", dtype_name(element));
  kernel.constants({{"warpgroups", setup.warpgroups},
                    {"tile_m", knobs.tile_m},
                    {"value_columns", setup.value_columns},
                    {"value_slices", 1},
                    {"producer_registers", setup.producer_registers},
                    {"consumer_registers", setup.consumer_registers}});
  kernel.flag("columns_in_fours", false);
  kernel.flag("overlaps", knobs.overlap != 0);
  declare_producers(kernel, plan, setup.attention, tiling,
                    {setup.tile_n, knobs.stages, knobs.q_stages, values, setup.widens_v,
                     knobs.evict_first != 0, knobs.schedule == HopperAttentionKnobs::dynamic});
  declare_attention_inputs(kernel, plan, setup.attention, tiling, setup.stages_bias());
  const AttentionResults results(kernel, plan, setup.attention, tiling.splits,
                                 kernel.shape.grid[0] * 4 * setup.warpgroups);
  plan.add_step(kernel);
  results.finish(plan);
}

}  // namespace

constinit const Engine engines::hopper_attention =
    make_engine<HopperAttentionKnobs, emit, resolve_knobs>({.name = "hopper_attention",
                                                            .capability = hopper_attention_capability,
                                                            .knobs = hopper_attention_knobs,
                                                            .inspect = inspect_tma_attention});

}  // namespace kiln
