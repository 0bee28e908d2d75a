// The engine of attention/sm90/hopper_backward.cuh.
#include <vector>

#include "jit/codegen/occupancy.h"
#include "jit/codegen/wgmma.h"
#include "jit/engines/attention/backward.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/engine.h"

namespace kiln {
namespace {

constexpr Capability hopper_backward_capability{
    .kind = FusionKind::attention_backward,
    .architectures = {Arch::sm90a},
    .input_dtypes = {DType::f16, DType::bf16},
    .output_dtypes = {DType::f16, DType::bf16, DType::f32},
};

constexpr Knob hopper_backward_knobs[] = {
    knob(&HopperBackwardKnobs::add_dq, "add_dq", {0, 1}, changes_bits),
    knob(&HopperBackwardKnobs::tile_m, "m", {128, 192, 64}, changes_bits),
    knob(&HopperBackwardKnobs::tile_n, "n", {32, 128, 16}, changes_bits),
    knob(&HopperBackwardKnobs::dq_tile_m, "q_m", {128, 192, 64}, changes_bits),
    knob(&HopperBackwardKnobs::dq_tile_n, "q_n", {32, 128, 16}, changes_bits),
    knob(&HopperBackwardKnobs::stages, "stages", {2, 8}, changes_bits),
    knob(&HopperBackwardKnobs::resident_stages, "held_stages", {1, 2}, changes_bits),
    knob(&HopperBackwardKnobs::separate_dv, "apart", {0, 1}, changes_bits),
    knob(&HopperBackwardKnobs::split_heads, "split", {1, 256}, splits_sum),
    knob(&HopperBackwardKnobs::section_tiles, "section_tiles", {1, 1 << 20}, changes_bits),
    knob(&HopperBackwardKnobs::pdl, "dependent", {0, 1}, changes_bits),
};

// What a math thread needs beside its operands and accumulators.
constexpr int working_registers = 32;

// One launch of the kernel.
struct Pass {
  const AttentionBackward& attention;
  bool holds_keys;
  int rows, columns, held_stages;
  bool sums_scoring;  // dK if it holds keys, and else dQ
  bool sums_dv = false;
  bool adds_dq = false;
  int scoring_stages = 2, valued_stages = 1;

  int groups() const { return rows / 64; }
  int threads() const { return 128 * (groups() + 1); }
  int head_columns() const { return padded(attention.head_size, 32); }
  int value_columns() const { return padded(attention.value_size, 32); }

  int needed_registers() const {
    const int sums = (sums_scoring ? head_columns() / 2 : 0) + (sums_dv ? value_columns() / 2 : 0);
    // Over the widest blocks, ptxas keeps many capped scores beside their slopes.
    const int capped = attention.op.softcap != 0 && columns > 96 ? 24 : 0;
    return sums + (sums_scoring ? columns : columns * 3 / 4) + capped + working_registers;
  }
  int helper_registers() const { return groups() == 3 ? 32 : needed_registers() > 232 ? 24 : 40; }
  int math_registers() const {
    return (registers_per_thread(threads()) * (groups() + 1) - helper_registers()) / groups() / 8 * 8;
  }

  int shared_bytes() const {
    const int scoring_row = 2 * padded(attention.head_size, 64);
    const int valued_row = 2 * padded(attention.value_size, 64);
    const int tiles = held_stages * rows * (scoring_row + (sums_scoring ? valued_row : 0)) +
                      columns * (scoring_stages * scoring_row + valued_stages * valued_row +
                                 (adds_dq ? 4 * rows + 2 * scoring_row : 0));
    const int statistics = holds_keys ? scoring_stages * 8 * columns : 0;
    const int bookkeeping = 288 + 32 * scoring_stages + 16 * (valued_stages + held_stages);
    return padded(tiles + statistics + bookkeeping, 1024);
  }

  // The scoring operand is needed for longer, so it gets each further stage first.
  void add_stages(int most, const GpuProfile& gpu) {
    // A warpgroup that also sums dV asks for the next dO before the other has finished with this one.
    if (sums_dv && sums_scoring) valued_stages = 2;
    while (valued_stages < most) {
      int& stages = scoring_stages > valued_stages ? valued_stages : scoring_stages;
      ++stages;
      if (shared_bytes() <= gpu.block_shared_bytes) continue;
      --stages;
      return;
    }
  }
};

std::vector<Pass> passes_of(const AttentionBackward& attention, const GpuProfile& gpu,
                            const HopperBackwardKnobs& knobs) {
  std::vector<Pass> passes;
  const auto hold_keys = [&](bool dk, bool dv, bool adds_dq) {
    if (dk || dv)
      passes.push_back({attention, true, knobs.tile_m, knobs.tile_n, knobs.resident_stages, dk, dv, adds_dq});
  };
  const bool is_apart = knobs.separate_dv == 1;
  hold_keys(attention.dk != nullptr, attention.dv != nullptr && !is_apart, knobs.add_dq == 1);
  hold_keys(false, attention.dv != nullptr && is_apart, false);
  if (attention.dq != nullptr && knobs.add_dq == 0)
    passes.push_back({attention, false, knobs.dq_tile_m, knobs.dq_tile_n, knobs.resident_stages, true});
  for (Pass& pass : passes) pass.add_stages(knobs.stages, gpu);
  return passes;
}

Unsupported inspect_hopper_backward(const FusionGroup& fusion) {
  return AttentionBackward(fusion).misaligned();
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperBackwardKnobs& knobs) {
  const AttentionBackward attention(fusion);
  derive(knobs, knobs.separate_dv,
         padded(attention.head_size, 32) + padded(attention.value_size, 32) > 320 ? 1 : 0);
  if (Unsupported reason = attention.split_misfit(knobs.split_heads)) return reason;
  if (knobs.add_dq == 1) {
    if (attention.deterministic) return "only a launch of its own sums dQ in a fixed order";
    if (attention.dq == nullptr || attention.dk == nullptr || attention.head_size > 128 ||
        knobs.tile_m != 128)
      return "adding to dQ needs dQ and dK to be used, a head size of at most 128, and m=128";
  }
  for (const Pass& pass : passes_of(attention, gpu, knobs)) {
    if (pass.needed_registers() > pass.math_registers()) return "the tile does not fit in registers";
    if (Unsupported misfit = shared_memory_misfit(pass.shared_bytes(), gpu)) return misfit;
  }
  return std::nullopt;
}

void declare_maps(KernelBuilder& kernel, const Pass& pass) {
  const auto declare_side = [&](bool of_keys, const std::string& prefix, int rows) {
    const auto declare = [&](const char* name, const Operand& operand) {
      kernel.tensor_map(prefix + name, operand.location,
                        map_recipe(operand, Attention::frame_of(operand), rows, 64));
    };
    declare("scoring", *pass.attention.input(of_keys ? AttentionOp::k : AttentionOp::q));
    declare("valued",
            of_keys ? *pass.attention.input(AttentionOp::v) : pass.attention.saved(AttentionBackwardOp::d_o));
  };
  declare_side(pass.holds_keys, "held_", pass.rows);
  declare_side(!pass.holds_keys, "", pass.columns);
}

void declare_products(KernelBuilder& kernel, const Pass& pass) {
  const DType element = pass.attention.op.operand_dtype;
  kernel.type("Element", dtype_name(element));
  declare_wgmma(kernel, element, pass.columns);
  if (pass.sums_scoring) declare_wgmma(kernel, element, pass.head_columns());
  if (pass.sums_dv) declare_wgmma(kernel, element, pass.value_columns());
  if (pass.adds_dq && pass.attention.head_size <= 64) declare_wgmma(kernel, element, pass.columns / 2);
  kernel.constants({{"groups", pass.groups()},
                    {"tile_n", pass.columns},
                    {"head_columns", pass.head_columns()},
                    {"value_columns", pass.value_columns()},
                    {"held_stages", pass.held_stages},
                    {"scoring_stages", pass.scoring_stages},
                    {"valued_stages", pass.valued_stages},
                    {"helper_registers", pass.helper_registers()},
                    {"math_registers", pass.math_registers()}});
  kernel.flag("holds_keys", pass.holds_keys);
  kernel.flag("sums_scoring", pass.sums_scoring);
  kernel.flag("sums_dv", pass.sums_dv);
  kernel.flag("adds_dq", pass.adds_dq);
}

void emit(const FusionGroup& fusion, const HopperBackwardKnobs& knobs, PlanBuilder& plan) {
  const AttentionBackward attention(fusion);
  const std::vector<Pass> passes = passes_of(attention, plan.gpu, knobs);
  std::optional<QuerySums> sums;
  if (knobs.add_dq == 1) sums = {"TransposedSums", padded(attention.head_size, 64)};
  const BackwardLaunches launches(plan, attention, knobs.tile_n, sums, knobs.split_heads,
                                  static_cast<int>(passes.size()));

  for (int index = 0; const Pass& pass : passes) {
    KernelBuilder kernel("attention/sm90/hopper_backward.cuh", "HopperBackward");
    const Expr tiles = launches.declare(kernel, {pass.holds_keys, pass.rows, knobs.section_tiles});
    kernel.shape = {.grid = {plan.blocks_for(tiles, 1), 1, 1},
                    .threads = pass.threads(),
                    .shared_bytes = pass.shared_bytes(),
                    .dependent = knobs.pdl != 0};
    kernel.address("claimed", DType::i32, launches.counter(index++));
    declare_products(kernel, pass);
    declare_maps(kernel, pass);
    plan.add_step(kernel);
  }
  launches.finish();
}

}  // namespace

constinit const Engine engines::hopper_backward =
    make_engine<HopperBackwardKnobs, emit, resolve_knobs>({.name = "hopper_backward",
                                                           .capability = hopper_backward_capability,
                                                           .knobs = hopper_backward_knobs,
                                                           .inspect = inspect_hopper_backward});

}  // namespace kiln
