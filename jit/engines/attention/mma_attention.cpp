// The engine of attention/sm80/mma_attention.cuh.
#include <algorithm>

#include "jit/codegen/occupancy.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/engine.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

using In = AttentionOp::Input;

constexpr Capability mma_attention_capability{
    .kind = FusionKind::attention,
    .architectures = every_architecture,
    .input_dtypes = {DType::f16, DType::bf16, DType::e4m3},
    .output_dtypes = {DType::f16, DType::bf16, DType::f32},
};

constexpr Knob mma_attention_knobs[] = {
    knob(&MmaAttentionKnobs::tile_m, "m", {64, 128, 64}, keeps_bits),
    knob(&MmaAttentionKnobs::tile_n, "n", {64, 128, 64}, changes_bits),
    knob(&MmaAttentionKnobs::warps, "warps", {4, 8, 4}, keeps_bits),
    knob(&MmaAttentionKnobs::blocks_per_sm, "resident", {1, 4}, keeps_bits),
    knob(&MmaAttentionKnobs::stages, "stages", {1, 4}, keeps_bits),
    knob(&MmaAttentionKnobs::q_in_registers, "hold", {0, 1}, changes_bits),
    knob(&MmaAttentionKnobs::promote, "promote", {0, 1}, changes_bits),
    knob(&MmaAttentionKnobs::pack_gqa, "pack", {1, 128}, keeps_bits),
    knob(&MmaAttentionKnobs::split_kv, "split", {1, 256}, splits_sum),
    knob(&MmaAttentionKnobs::section, "section", {1, 1 << 20}, keeps_bits),
    knob(&MmaAttentionKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

// What a thread needs beside its scores, values and queries.
constexpr int mma_working_registers = 60;

struct MmaAttentionSetup {
  MmaAttentionSetup(const FusionGroup& fusion, const MmaAttentionKnobs& knobs)
      : attention(fusion),
        element_bytes(fusion.operands[0]->element_bytes()),
        m(knobs.tile_m),
        n(knobs.tile_n),
        value_columns(padded(attention.value_size, 32)) {}

  int shared_bytes(int stages) const {
    const auto row_bytes = [&](int size) { return padded(size * element_bytes, 64); };
    return (m + stages * n) * row_bytes(attention.head_size) + stages * n * row_bytes(attention.value_size) +
           1024;
  }

  int m_tiles(int warps) const { return m / 16 / warps; }

  int registers(int warps, bool q_in_registers) const {
    const int queries = q_in_registers ? padded(attention.head_size * element_bytes, 32) / 8 : 0;
    // For a block's own sums, and for the operands that sm_90 and sm_100 widen in place of an FP8
    // instruction.
    const int for_fp8 = element_bytes == 1 ? n / 2 - 4 : 0;
    // With these, two 16-row tiles that take all the registers were seen to spill.
    const int margin = attention.op.softcap != 0 || attention.head_size > 192 ? 8 * (m_tiles(warps) - 1) : 0;
    return m_tiles(warps) * (n / 2 + value_columns / 2 + queries) + mma_working_registers + for_fp8 + margin;
  }

  bool fits_registers(int warps, int resident, bool q_in_registers) const {
    return registers(warps, q_in_registers) <= registers_per_thread(32 * warps * resident);
  }

  Attention attention;
  int element_bytes, m, n, value_columns;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, MmaAttentionKnobs& knobs) {
  const MmaAttentionSetup setup(fusion, knobs);
  if (setup.element_bytes == 1 && gpu.arch < Arch::sm89)
    return fmt::format("FP8 needs the tensor cores of sm_89 or later, and this is {}", arch_name(gpu.arch));
  // sm_90 and sm_100 have no FP8 instruction of this kind, and ptxas makes it of f16 ones and additions in
  // f32.
  derive(knobs, knobs.promote,
         setup.element_bytes == 1 && gpu.arch != Arch::sm90a && gpu.arch != Arch::sm100 ? 1 : 0);
  // Two 16-row tiles to a warp halve the reads of shared memory, which is what limits one.
  derive(knobs, knobs.warps, setup.m_tiles(4) == 1 || setup.fits_registers(4, 1, false) ? 4 : 8);
  const int warps = knobs.warps;
  if (setup.m_tiles(warps) == 0) return "a warp needs 16 rows";

  // Blocks that hide each other's latencies come first. Stages and Q take what they leave.
  const auto fits = [&](int resident, int stages, bool q_in_registers) {
    return setup.shared_bytes(stages) <= shared_bytes_per_block(gpu, resident) &&
           setup.fits_registers(warps, resident, q_in_registers);
  };
  int resident = 4;
  while (resident > 1 && !fits(resident, std::max(knobs.stages, 1), knobs.q_in_registers == 1)) --resident;
  derive(knobs, knobs.blocks_per_sm, resident);
  derive(knobs, knobs.stages, fits(knobs.blocks_per_sm, 2, false) ? 2 : 1);
  derive(knobs, knobs.q_in_registers, fits(knobs.blocks_per_sm, 1, true) ? 1 : 0);

  if (Unsupported reason = resolve_tiling(setup.attention, knobs.tile_m, knobs.split_kv, knobs.pack_gqa))
    return reason;
  if (!setup.fits_registers(warps, knobs.blocks_per_sm, knobs.q_in_registers == 1))
    return "the tile does not fit in registers";
  return shared_memory_misfit(setup.shared_bytes(knobs.stages), gpu);
}

void emit(const FusionGroup& fusion, const MmaAttentionKnobs& knobs, PlanBuilder& plan) {
  const MmaAttentionSetup setup(fusion, knobs);
  const Attention& attention = setup.attention;
  const AttentionTiling tiling{knobs.pack_gqa, setup.m / knobs.pack_gqa, knobs.split_kv, knobs.section};
  const DType element = fusion.operands[0]->dtype;

  KernelBuilder kernel("attention/sm80/mma_attention.cuh", "MmaAttention");
  kernel.shape = {.grid = {plan.blocks_for(tiling.blocks(attention), 0), 1, 1},
                  .threads = 32 * knobs.warps,
                  .shared_bytes = setup.shared_bytes(knobs.stages),
                  .dependent = knobs.pdl != 0};
  kernel.resident_blocks = knobs.blocks_per_sm;
  kernel.type("Element", dtype_name(element));
  kernel.type("ElementP", dtype_name(element));
  kernel.constants({{"tile_m", setup.m},
                    {"m_tiles", setup.m_tiles(knobs.warps)},
                    {"tile_n", setup.n},
                    {"value_columns", setup.value_columns},
                    {"stages", knobs.stages}});
  kernel.flag("is_capped", kernel.shape.grid[0] != tiling.blocks(attention));
  kernel.flag("promotes", knobs.promote != 0);
  kernel.flag("q_in_registers", knobs.q_in_registers != 0);
  declare_attention_inputs(kernel, plan, attention, tiling);
  const AttentionResults results(kernel, plan, attention, tiling.splits,
                                 tiling.count(attention) * (setup.m / 16));
  declare_operands(kernel, attention);
  if (attention.page_size > 0) kernel.size("pages", attention.input(In::k)->shape[0]);
  plan.add_step(kernel);
  results.finish(plan);
}

}  // namespace

constinit const Engine engines::mma_attention = make_engine<MmaAttentionKnobs, emit, resolve_knobs>(
    {.name = "mma_attention", .capability = mma_attention_capability, .knobs = mma_attention_knobs});

}  // namespace kiln
