// The engine of attention/sm90/hopper_backward.cuh.
#include <vector>

#include "jit/codegen/occupancy.h"
#include "jit/codegen/wgmma.h"
#include "jit/engines/attention/backward.h"
#include "jit/engines/attention/functions.h"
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

// What a consumer thread needs beside its operands and accumulators.
constexpr int backward_working_registers = 32;

// One launch of the kernel.
struct Pass {
  const AttentionBackward& attention;
  bool kv_resident;
  int rows, columns, resident_stages;
  bool computes_dqk;  // dK if K and V are resident, and else dQ
  bool computes_dv = false;
  bool adds_dq = false;
  int qk_stages = 2, vdo_stages = 1;

  int warpgroups() const { return rows / 64; }
  int threads() const { return 128 * (warpgroups() + 1); }
  int head_columns() const { return padded(attention.head_size, 32); }
  int value_columns() const { return padded(attention.value_size, 32); }

  bool stages_bias() const {
    return attention.has_additive_function() && attention.stageable_bias() != nullptr;
  }

  int needed_registers() const {
    const int accumulators =
        (computes_dqk ? head_columns() / 2 : 0) + (computes_dv ? value_columns() / 2 : 0);
    // Over the widest blocks, ptxas keeps many capped scores beside dS.
    const int capped = attention.op.softcap != 0 && columns > 96 ? 24 : 0;
    const bool is_in_place = !attention.has_score_function() || attention.has_additive_function();
    return accumulators + (computes_dqk ? columns : columns * 3 / 4) + capped + backward_working_registers +
           (is_in_place ? attention.in_place_function_registers(columns / 2)
                        : attention.function_registers(columns / 2));
  }
  int producer_registers() const { return warpgroups() == 3 ? 32 : needed_registers() > 232 ? 24 : 40; }
  int consumer_registers() const {
    return (registers_per_thread(threads()) * (warpgroups() + 1) - producer_registers()) / warpgroups() / 8 *
           8;
  }

  int shared_bytes() const {
    const int qk_row = 2 * padded(attention.head_size, 64);
    const int vdo_row = 2 * padded(attention.value_size, 64);
    const int tiles =
        resident_stages * rows * (qk_row + (computes_dqk ? vdo_row : 0)) +
        columns * (qk_stages * qk_row + vdo_stages * vdo_row + (adds_dq ? 4 * rows + 2 * qk_row : 0));
    const int row_stats = kv_resident ? qk_stages * row_stats_bytes(columns) : 0;
    const int bookkeeping = 288 + 32 * qk_stages + 16 * (vdo_stages + resident_stages);
    const int bias = kv_resident ? staged_bias_bytes(columns, 16) : staged_bias_bytes(16, columns);
    return padded(tiles + row_stats + (stages_bias() ? rows / 16 * bias : 0) + bookkeeping, 1024);
  }

  // The streamed Q or K is needed for longer, so it gets each further stage first.
  void add_stages(int most, const GpuProfile& gpu) {
    // A warpgroup that also computes dV asks for the next dO before the other has finished with this one.
    if (computes_dv && computes_dqk) vdo_stages = 2;
    while (vdo_stages < most) {
      int& stages = qk_stages > vdo_stages ? vdo_stages : qk_stages;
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
  const auto add_kv_pass = [&](bool dk, bool dv, bool adds_dq) {
    if (dk || dv)
      passes.push_back({attention, true, knobs.tile_m, knobs.tile_n, knobs.resident_stages, dk, dv, adds_dq});
  };
  const bool is_apart = knobs.separate_dv == 1;
  add_kv_pass(attention.dk != nullptr, attention.dv != nullptr && !is_apart, knobs.add_dq == 1);
  add_kv_pass(false, attention.dv != nullptr && is_apart, false);
  if (attention.dq != nullptr && knobs.add_dq == 0)
    passes.push_back({attention, false, knobs.dq_tile_m, knobs.dq_tile_n, knobs.resident_stages, true});
  for (Pass& pass : passes) pass.add_stages(knobs.stages, gpu);
  return passes;
}

Unsupported inspect_hopper_backward(const FusionGroup& fusion) {
  const AttentionBackward attention(fusion);
  if (attention.dbias != nullptr && attention.dq == nullptr)
    return "it gives the bias's gradient only beside dQ";
  return attention.misaligned();
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperBackwardKnobs& knobs) {
  const AttentionBackward attention(fusion);
  derive(knobs, knobs.separate_dv,
         padded(attention.head_size, 32) + padded(attention.value_size, 32) > 320 ? 1 : 0);
  if (Unsupported reason = attention.split_misfit(knobs.split_heads)) return reason;
  if (knobs.add_dq == 1) {
    if (attention.dbias != nullptr) return "the bias's gradient comes from dQ's own launch";
    if (attention.deterministic) return "only a launch of its own sums dQ in a fixed order";
    if (attention.dq == nullptr || attention.dk == nullptr || attention.head_size > 128 ||
        knobs.tile_m != 128)
      return "adding to dQ needs dQ and dK to be used, a head size of at most 128, and m=128";
  }
  for (const Pass& pass : passes_of(attention, gpu, knobs)) {
    if (pass.needed_registers() > pass.consumer_registers()) return "the tile does not fit in registers";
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
    declare("qk", *pass.attention.input(of_keys ? AttentionOp::k : AttentionOp::q));
    declare("vdo", of_keys ? *pass.attention.input(AttentionOp::v) : *pass.attention.input(AttentionOp::d_o));
  };
  declare_side(pass.kv_resident, "resident_", pass.rows);
  declare_side(!pass.kv_resident, "streamed_", pass.columns);
}

void declare_gemms(KernelBuilder& kernel, const Pass& pass) {
  const DType element = pass.attention.op.operand_dtype;
  kernel.type("Element", dtype_name(element));
  declare_wgmma(kernel, element, pass.columns);
  if (pass.computes_dqk) declare_wgmma(kernel, element, pass.head_columns());
  if (pass.computes_dv) declare_wgmma(kernel, element, pass.value_columns());
  if (pass.adds_dq && pass.attention.head_size <= 64) declare_wgmma(kernel, element, pass.columns / 2);
  kernel.constants({{"warpgroups", pass.warpgroups()},
                    {"tile_n", pass.columns},
                    {"head_columns", pass.head_columns()},
                    {"value_columns", pass.value_columns()},
                    {"resident_stages", pass.resident_stages},
                    {"qk_stages", pass.qk_stages},
                    {"vdo_stages", pass.vdo_stages},
                    {"producer_registers", pass.producer_registers()},
                    {"consumer_registers", pass.consumer_registers()}});
  kernel.flag("kv_resident", pass.kv_resident);
  kernel.flag("computes_dqk", pass.computes_dqk);
  kernel.flag("computes_dv", pass.computes_dv);
  kernel.flag("has_additive_function", pass.attention.has_additive_function());
  kernel.flag("adds_dq", pass.adds_dq);
}

void emit(const FusionGroup& fusion, const HopperBackwardKnobs& knobs, PlanBuilder& plan) {
  const AttentionBackward attention(fusion);
  const std::vector<Pass> passes = passes_of(attention, plan.gpu, knobs);
  std::optional<DqAccumulator> dq_accum;
  if (knobs.add_dq == 1) dq_accum = {"DqByLane", padded(attention.head_size, 64)};
  const BackwardLaunches launches(plan, attention, knobs.tile_n, dq_accum, knobs.split_heads,
                                  static_cast<int>(passes.size()));

  for (int index = 0; const Pass& pass : passes) {
    KernelBuilder kernel("attention/sm90/hopper_backward.cuh", "HopperBackward");
    const Expr tiles =
        launches.declare(kernel, {pass.kv_resident, pass.rows, knobs.section_tiles,
                                  !pass.kv_resident && attention.dbias != nullptr, pass.stages_bias()});
    kernel.shape = {.grid = {plan.blocks_for(tiles, 1), 1, 1},
                    .threads = pass.threads(),
                    .shared_bytes = pass.shared_bytes(),
                    .dependent = knobs.pdl != 0};
    kernel.address("tile_counter", DType::i32, launches.counter(index++));
    declare_gemms(kernel, pass);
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
