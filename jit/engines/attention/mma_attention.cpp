// The engines of attention/sm80/mma_attention.cuh: for any GPU, and for FP8 with the instructions of SM120.
#include <algorithm>
#include <bit>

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

constexpr Knob sm120_attention_knobs[] = {
    knob(&MmaAttentionKnobs::tile_m, "m", {16, 128, 16}, keeps_bits),
    knob(&MmaAttentionKnobs::tile_n, "n", {32, 128, 32}, changes_bits),
    knob(&MmaAttentionKnobs::warps, "warps", {4, 8, 4}, keeps_bits),
    knob(&MmaAttentionKnobs::blocks_per_sm, "resident", {1, 4}, keeps_bits),
    knob(&MmaAttentionKnobs::stages, "stages", {1, 4}, keeps_bits),
    knob(&MmaAttentionKnobs::q_in_registers, "hold", {0, 1}, changes_bits),
    knob(&MmaAttentionKnobs::promote, "promote", {0, 1}, changes_bits),
    knob(&MmaAttentionKnobs::pack_gqa, "pack", {1, 128}, keeps_bits),
    knob(&MmaAttentionKnobs::split_kv, "split", {1, 256}, splits_sum),
    knob(&MmaAttentionKnobs::section, "section", {1, 1 << 20}, keeps_bits),
    knob(&MmaAttentionKnobs::pdl, "dependent", {0, 1}, keeps_bits),
    knob(&Sm120AttentionKnobs::transposes_bytes, "transpose", {0, 1}, keeps_bits),
};
constexpr auto mma_attention_knobs =
    std::span(sm120_attention_knobs).first<std::size(sm120_attention_knobs) - 1>();

// What a thread needs beside its scores, values and queries.
constexpr int mma_working_registers = 60;

struct MmaAttentionSetup {
  MmaAttentionSetup(const FusionGroup& fusion, const MmaAttentionKnobs& knobs)
      : attention(fusion),
        element_bytes(fusion.operands[In::q]->element_bytes()),
        key_bytes(fusion.operands[In::k]->element_bytes()),
        m(knobs.tile_m),
        n(knobs.tile_n) {}

  static int row_bytes(int size, int bytes) { return padded(size * bytes, 64); }

  int shared_bytes(int stages) const {
    const int queries = row_bytes(attention.head_size, element_bytes) +
                        (attention.has(In::qv) ? row_bytes(attention.value_size, element_bytes) : 0);
    const int keys = row_bytes(attention.head_size, key_bytes) + row_bytes(attention.value_size, key_bytes);
    return m * queries + stages * n * keys + 1024;
  }

  // Whether the threads of a copy cover no more rows in one pass than a tile has.
  bool fills_passes(int warps) const {
    const auto fills = [&](int rows, int size, int bytes) {
      return rows >= (row_bytes(size, bytes) % 128 == 0 ? 4 : 8) * warps;
    };
    return fills(m, attention.head_size, element_bytes) && fills(n, attention.head_size, key_bytes) &&
           fills(n, attention.value_size, key_bytes) &&
           (!attention.has(In::qv) || fills(m, attention.value_size, element_bytes));
  }

  int m_tiles(int warps) const { return std::max(m / 16 / warps, 1); }
  int value_slices(int warps) const { return std::max(16 * warps / m, 1); }
  int value_columns(int warps) const { return padded(attention.value_size / value_slices(warps), 32); }

  int registers(int warps, bool q_in_registers) const {
    const int queries = q_in_registers ? padded(attention.head_size * element_bytes, 32) / 8 : 0;
    // For a block's own sums, and for the operands that are widened: by Kiln, or by sm_90 and sm_100 in place
    // of an FP8 instruction.
    const int for_fp8 = key_bytes == 1 ? n / 2 - 4 + (attention.has_fp8_cache() ? 24 : 0) : 0;
    // With these, two 16-row tiles that take all the registers were seen to spill.
    const int margin = attention.op.softcap != 0 || attention.head_size > 192 ? 8 * (m_tiles(warps) - 1) : 0;
    return m_tiles(warps) *
               (n / 2 + value_columns(warps) / 2 + queries + attention.function_registers(n / 2)) +
           mma_working_registers + for_fp8 + margin;
  }

  bool fits_registers(int warps, int resident, bool q_in_registers) const {
    return registers(warps, q_in_registers) <= registers_per_thread(32 * warps * resident);
  }

  Attention attention;
  int element_bytes, key_bytes, m, n;
};

Unsupported warps_misfit(const MmaAttentionSetup& setup, int warps) {
  if (!std::has_single_bit<unsigned>(setup.m) || !std::has_single_bit<unsigned>(setup.n))
    return "m and n must be powers of two";
  const Attention& attention = setup.attention;
  if (const int slices = setup.value_slices(warps); slices > 1) {
    if (attention.value_size * setup.key_bytes % (128 * slices) != 0)
      return "warps that share 16 rows each need a multiple of 128 bytes of V's head";
    if (!attention.fusion.reductions.empty() ||
        attention.fusion.destination(AttentionOp::probability_amax) != nullptr)
      return "warps cannot share 16 rows where an amax is wanted";
  }
  if (!setup.fills_passes(warps)) return "the tile has too few rows for so many warps";
  return std::nullopt;
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, MmaAttentionKnobs& knobs) {
  const MmaAttentionSetup setup(fusion, knobs);
  if (setup.element_bytes == 1 && !gpu.has(Feature::fp8_mma))
    return fmt::format("FP8 needs the tensor cores of sm_89 or later, and this is {}", arch_name(gpu.arch));
  // sm_90 and sm_100 have no FP8 instruction of this kind, and ptxas makes it of f16 ones and additions in
  // f32.
  derive(knobs, knobs.promote, setup.element_bytes == 1 && gpu.has(Feature::native_fp8_mma) ? 1 : 0);
  // Two 16-row tiles to a warp halve the reads of shared memory, which is what limits one.
  derive(knobs, knobs.warps,
         (setup.m_tiles(4) == 1 && setup.value_columns(4) <= usual_head_size) ||
                 setup.fits_registers(4, 1, false)
             ? 4
             : 8);
  const int warps = knobs.warps;
  if (Unsupported reason = warps_misfit(setup, warps)) return reason;
  const Attention& attention = setup.attention;
  // V is needed for S then, and so cannot load under it.
  const int least_stages = attention.has(In::qv) ? 2 : 1;

  // Blocks that hide each other's latencies come first. Stages and Q take what they leave.
  const auto fits = [&](int resident, int stages, bool q_in_registers) {
    return setup.shared_bytes(stages) <= shared_bytes_per_block(gpu, resident) &&
           setup.fits_registers(warps, resident, q_in_registers);
  };
  int resident = 4;
  while (resident > 1 && !fits(resident, std::max(knobs.stages, least_stages), knobs.q_in_registers == 1))
    --resident;
  derive(knobs, knobs.blocks_per_sm, resident);
  derive(knobs, knobs.stages, fits(knobs.blocks_per_sm, 2, false) ? 2 : least_stages);
  derive(knobs, knobs.q_in_registers,
         !attention.has_fp8_cache() && fits(knobs.blocks_per_sm, 1, true) ? 1 : 0);
  if (knobs.stages < least_stages) return "qv needs two stages";
  if (attention.has_fp8_cache() && (knobs.q_in_registers == 1 || knobs.promote == 1))
    return "hold and promote are not for an FP8 cache under 16-bit queries";

  if (Unsupported reason = resolve_tiling(setup.attention, knobs.tile_m, knobs.split_kv, knobs.pack_gqa))
    return reason;
  // A head up to 256 wide has no smaller tile than this, so a few spills are better than no plan.
  const bool is_last_resort = setup.m == 64 && setup.n == 32 && knobs.blocks_per_sm == 1 &&
                              knobs.q_in_registers == 0 && !attention.is_wide();
  if (!is_last_resort && !setup.fits_registers(warps, knobs.blocks_per_sm, knobs.q_in_registers == 1))
    return "the tile does not fit in registers";
  return shared_memory_misfit(setup.shared_bytes(knobs.stages), gpu);
}

void add_attention_steps(const FusionGroup& fusion, const MmaAttentionKnobs& knobs, PlanBuilder& plan,
                         bool uses_scaled_mma, bool transposes_bytes) {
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
  kernel.type("ElementKv", dtype_name(attention.input(In::k)->dtype));
  kernel.type("ElementP", dtype_name(element));
  kernel.constants({{"tile_m", setup.m},
                    {"m_tiles", setup.m_tiles(knobs.warps)},
                    {"tile_n", setup.n},
                    {"value_columns", setup.value_columns(knobs.warps)},
                    {"value_slices", setup.value_slices(knobs.warps)},
                    {"stages", knobs.stages}});
  kernel.flag("is_capped", kernel.shape.grid[0] != tiling.blocks(attention));
  kernel.flag("columns_in_fours", setup.key_bytes == 1 && !transposes_bytes);
  kernel.flag("scaled_mma", uses_scaled_mma);
  kernel.needs_family_target = uses_scaled_mma;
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

void emit(const FusionGroup& fusion, const MmaAttentionKnobs& knobs, PlanBuilder& plan) {
  add_attention_steps(fusion, knobs, plan, false, false);
}

Unsupported resolve_for_sm120(const FusionGroup& fusion, const GpuProfile& gpu, Sm120AttentionKnobs& knobs) {
  return resolve_knobs(fusion, gpu, static_cast<MmaAttentionKnobs&>(knobs));
}

void emit_for_sm120(const FusionGroup& fusion, const Sm120AttentionKnobs& knobs, PlanBuilder& plan) {
  add_attention_steps(fusion, knobs, plan, true, knobs.transposes_bytes != 0);
}

}  // namespace

constinit const Engine engines::mma_attention = make_engine<MmaAttentionKnobs, emit, resolve_knobs>(
    {.name = "mma_attention", .capability = mma_attention_capability, .knobs = mma_attention_knobs});

constinit const Engine engines::sm120_attention =
    make_engine<Sm120AttentionKnobs, emit_for_sm120, resolve_for_sm120>(
        {.name = "sm120_attention",
         .capability =
             {FusionKind::attention, {Arch::sm120}, {DType::e4m3}, mma_attention_capability.output_dtypes},
         .knobs = sm120_attention_knobs,
         .is_unproven = true});

}  // namespace kiln
