// The engine of attention/sm80/mma_backward.cuh.
#include <algorithm>

#include "jit/codegen/occupancy.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/attention/backward.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/engine.h"

namespace kiln {
namespace {

constexpr Capability mma_backward_capability{
    .kind = FusionKind::attention_backward,
    .architectures = every_architecture,
    .input_dtypes = {DType::f16, DType::bf16},
    .output_dtypes = {DType::f16, DType::bf16, DType::f32},
};

constexpr Knob mma_backward_knobs[] = {
    knob(&MmaBackwardKnobs::tile_m, "m", {64, 128, 64}, changes_bits),
    knob(&MmaBackwardKnobs::tile_n, "n", {16, 96, 16}, changes_bits),
    knob(&MmaBackwardKnobs::add_dq, "add_dq",
         {MmaBackwardKnobs::own_launch, MmaBackwardKnobs::added_in_fours}, changes_bits),
    knob(&MmaBackwardKnobs::split_heads, "split", {1, 256}, splits_sum),
    knob(&MmaBackwardKnobs::section_tiles, "section_tiles", {1, 1 << 20}, changes_bits),
    knob(&MmaBackwardKnobs::pdl, "dependent", {0, 1}, changes_bits),
};

constexpr int mma_backward_threads = 256;
// What a thread needs beside its accumulators and their rounded copies.
constexpr int mma_backward_registers = 28;

struct MmaBackwardSetup {
  MmaBackwardSetup(const FusionGroup& fusion, const MmaBackwardKnobs& knobs)
      : attention(fusion), m(knobs.tile_m), n(knobs.tile_n) {}

  int shared_bytes(bool adds_dq) const {
    const int row_bytes = 2 * (padded(attention.head_size, 64) + padded(attention.value_size, 64));
    constexpr int work_bytes = 128;
    return padded((m + 2 * n) * row_bytes + (adds_dq ? 4 : 2) * m * n + 2 * row_stats_bytes(n) + work_bytes,
                  1024);
  }

  int dq_columns() const { return padded(attention.head_size, 32); }
  // Four warps take pieces of dQ that are 32 columns wide. Halving the queries may keep more of them busy.
  int dq_query_splits() const {
    const int pieces = dq_columns() / 32;
    return n % 32 == 0 && (n > 64 || ceil_div(2 * pieces, 4) < 2 * ceil_div(pieces, 4)) ? 2 : 1;
  }

  bool fits_registers(bool adds_dq) const {
    const int m_tiles = m / 64;
    const int gradient = m_tiles * padded(std::max(attention.head_size, attention.value_size), 16) / 2;
    const int scores = std::max(m_tiles * n * 3 / 4, adds_dq ? n / dq_query_splits() * 3 / 2 : 0);
    return gradient + scores + mma_backward_registers + m_tiles * attention.function_registers(n / 2) <=
           registers_per_thread(mma_backward_threads);
  }

  AttentionBackward attention;
  int m, n;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, MmaBackwardKnobs& knobs) {
  const MmaBackwardSetup setup(fusion, knobs);
  const AttentionBackward& attention = setup.attention;
  const bool can_add = !attention.deterministic && attention.dq != nullptr;
  const int widest =
      gpu.has(Feature::vector_atomics) ? MmaBackwardKnobs::added_in_fours : MmaBackwardKnobs::added_singly;
  derive(
      knobs, knobs.add_dq,
      can_add && setup.shared_bytes(true) <= gpu.block_shared_bytes ? widest : MmaBackwardKnobs::own_launch);
  const bool adds_dq = knobs.add_dq != MmaBackwardKnobs::own_launch;
  if (adds_dq && !can_add) return "adding to dQ needs it to be used, and keeps no fixed order";
  if (knobs.add_dq > widest) return "adding four floats at a time needs sm_90 or later";
  if (Unsupported reason = attention.split_misfit(knobs.split_heads)) return reason;
  if (!setup.fits_registers(adds_dq)) return "the tile does not fit in registers";
  return shared_memory_misfit(setup.shared_bytes(adds_dq), gpu);
}

void emit(const FusionGroup& fusion, const MmaBackwardKnobs& knobs, PlanBuilder& plan) {
  const MmaBackwardSetup setup(fusion, knobs);
  const AttentionBackward& attention = setup.attention;
  const bool adds_dq = knobs.add_dq != MmaBackwardKnobs::own_launch;
  std::optional<DqAccumulator> dq_accum;
  if (adds_dq)
    dq_accum = {knobs.add_dq == MmaBackwardKnobs::added_in_fours ? "DqByLane" : "DqByRegister",
                setup.dq_columns()};
  const BackwardLaunches launches(plan, attention, setup.n, dq_accum, knobs.split_heads);

  const auto add_gemms = [&](bool kv_resident, bool writes_dbias = false) {
    const bool adds_here = adds_dq && kv_resident;
    KernelBuilder kernel("attention/sm80/mma_backward.cuh", "MmaBackward");
    const Expr tiles = launches.declare(kernel, {kv_resident, setup.m, knobs.section_tiles, writes_dbias});
    kernel.shape = {.grid = {plan.blocks_for(tiles, 0), 1, 1},
                    .threads = mma_backward_threads,
                    .shared_bytes = setup.shared_bytes(adds_here),
                    .dependent = knobs.pdl != 0};
    kernel.type("Element", dtype_name(attention.op.operand_dtype));
    kernel.constant("m_tiles", setup.m / 64);
    kernel.constant("tile_n", setup.n);
    kernel.flag("is_capped", kernel.shape.grid[0] != tiles);
    kernel.flag("kv_resident", kv_resident);
    kernel.flag("adds_dq", adds_here);
    if (adds_here) {
      kernel.flag("vector_atomics", knobs.add_dq == MmaBackwardKnobs::added_in_fours);
      kernel.constant("dq_query_splits", setup.dq_query_splits());
    }
    declare_operands(kernel, attention);
    declare_heads(kernel, "d_o", attention.input(AttentionOp::d_o));
    plan.add_step(kernel);
  };
  if (adds_dq || attention.dk != nullptr || attention.dv != nullptr) add_gemms(true);
  if (!adds_dq && attention.dq != nullptr) add_gemms(false);
  if (attention.dbias != nullptr) add_gemms(false, true);
  launches.finish();
}

}  // namespace

constinit const Engine engines::mma_backward = make_engine<MmaBackwardKnobs, emit, resolve_knobs>(
    {.name = "mma_backward", .capability = mma_backward_capability, .knobs = mma_backward_knobs});

}  // namespace kiln
