// The engine of gemm/sm90/hopper_gemm.cuh: the persistent product on wgmma and TMA.
#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/hopper_mainloop.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/store_epilogue.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr Knob hopper_gemm_knobs[] = {
    knob(&HopperGemmKnobs::tile_m, "m", {64, 256, 64}, keeps_bits),
    knob(&HopperGemmKnobs::tile_n, "n", {16, 256, 16}, keeps_bits),
    knob(&HopperGemmKnobs::tile_k, "k", {64, 256, 64}, keeps_bits),
    knob(&HopperGemmKnobs::stages, "stages", {2, 16}, keeps_bits),
    knob(&HopperGemmKnobs::consumers, "groups", {1, 2}, keeps_bits),
    knob(&HopperGemmKnobs::pingpong, "pingpong", {0, 1}, keeps_bits),
    knob(&HopperGemmKnobs::cluster_m, "cluster_m", {1, 4}, keeps_bits),
    knob(&HopperGemmKnobs::cluster_n, "cluster_n", {1, 4}, keeps_bits),
    knob(&HopperGemmKnobs::raster_group, "band", {1, 64}, keeps_bits),
    knob(&HopperGemmKnobs::store_buffers, "buffers", {0, 8}, keeps_bits),
    knob(&HopperGemmKnobs::subtile_n, "drain", {16, 128, 16}, keeps_bits),
    knob(&HopperGemmKnobs::deferred_stores, "hold", {0, 32}, keeps_bits),
    knob(&HopperGemmKnobs::store_order, "retire", {0, 1}, keeps_bits),
    knob(&HopperGemmKnobs::evict_first, "once", {0, 2}, keeps_bits),
    knob(&HopperGemmKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

// Beyond its accumulators, a thread needs this many registers for one chunk of a simple epilogue.
constexpr int working_registers = 64;

struct HopperGemmSetup {
  HopperGemmSetup(const FusionGroup& fusion, const HopperGemmKnobs& knobs)
      : loop(Gemm(fusion), knobs, knobs.pingpong != 0, 1), drain(fusion, knobs) {}

  int staging_bytes() const { return std::max(4 * loop.groups * drain.warp_bytes(), 8); }
  int shared_bytes() const {
    return static_cast<int>(
        round_up(loop.stages * loop.stage_bytes() + staging_bytes() + loop.ring_bytes(), 1024));
  }
  int registers() const {
    return std::max(loop.accumulators() + working_registers, loop.registers() + drain.held_registers());
  }
  // The loaders are a warp each, unless a whole warpgroup must give up its registers to the others.
  bool shifts_registers() const {
    return loop.groups == 2 && registers() > registers_per_thread(2 * 128 + loop.loader_threads());
  }
  int threads() const { return 128 * loop.groups + (shifts_registers() ? 128 : loop.loader_threads()); }

  HopperMainloop loop;
  Drain drain;
};

// With ping-pong, the other warpgroup hides the stores.
int most_held_chunks(const FusionGroup& fusion, const HopperGemmKnobs& knobs, int span) {
  if (knobs.pingpong != 0 || !Drain::can_hold(fusion, knobs)) return 0;
  const HopperMainloop loop(Gemm(fusion), knobs, false, 1);
  // FP8's scales, each tensor of an epilogue and a group's depths keep a few registers through the main loop.
  const auto others = std::ssize(fusion.loads) + std::ssize(fusion.reductions) +
                      (loop.gemm.has_form(GroupedMatmulOp::Form::packed_k) ? 1 : 0);
  const int spare = (loop.promotes() ? std::min(240 - loop.registers(), 16) : 224 - loop.registers()) -
                    8 * static_cast<int>(others);
  return std::clamp(spare / (knobs.subtile_n / 4), 0, loop.group_rows / 64 * (span / knobs.subtile_n));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperGemmKnobs& knobs) {
  const int span = knobs.tile_n / (fusion.dual != nullptr ? 2 : 1);
  derive(knobs, knobs.consumers, knobs.pingpong != 0 || knobs.tile_m % 128 == 0 ? 2 : 1);
  Drain::derive(fusion, span, knobs);
  derive(knobs, knobs.tile_k, least_stage_depth(fusion));
  const int most_held = most_held_chunks(fusion, knobs, span);
  derive(knobs, knobs.deferred_stores, most_held);
  HopperGemmSetup layout(fusion, knobs);
  derive(knobs, knobs.stages,
         (gpu.block_shared_bytes - layout.staging_bytes() - 8) /
             (layout.loop.stage_bytes() + layout.loop.stage_extras()));
  layout.loop.stages = knobs.stages;

  if (knobs.pingpong != 0 && layout.loop.groups != 2) return "ping-pong takes two warpgroups";
  if (span % 16 != 0) return "for twin products, n must be a multiple of 32";
  if (Unsupported reason = layout.drain.misfit(layout.loop.group_rows == 64 ? knobs.tile_m : 64, span))
    return reason;
  if (knobs.deferred_stores > most_held)
    return fmt::format("this tile and epilogue can hold at most {} chunks", most_held);
  if (layout.loop.accumulators() > 192) return "a thread holds at most 192 accumulators";
  if (layout.loop.registers() > 240) return "the fresh accumulators of FP8 do not fit beside the others";
  if (Unsupported reason = layout.loop.misfit()) return reason;
  return shared_memory_misfit(layout.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const HopperGemmKnobs& knobs, PlanBuilder& plan) {
  const HopperGemmSetup layout(fusion, knobs);
  const HopperMainloop& loop = layout.loop;
  KernelBuilder kernel("gemm/sm90/hopper_gemm.cuh", "HopperGemm");
  kernel.shape.grid[0] =
      min(loop.clusters(), resident_clusters(plan.gpu, loop.cluster_blocks())) * loop.cluster_blocks();
  kernel.shape.threads = layout.threads();
  kernel.shape.shared_bytes = layout.shared_bytes();
  // Room for a second block lets the next kernel's prologue overlap this one's end.
  if (layout.shared_bytes() <= shared_bytes_per_block(plan.gpu, 2) &&
      layout.registers() <= registers_per_thread(2 * layout.threads())) {
    kernel.resident_blocks = 2;
  }
  loop.declare(kernel, fusion, plan);

  kernel.flag("pingpong", knobs.pingpong != 0);
  kernel.flag("shift_registers", layout.shifts_registers());
  layout.drain.declare(kernel);

  add_step_with_reductions(plan, kernel, fusion, 4 * loop.groups);
}

}  // namespace

constinit const Engine engines::hopper_gemm =
    make_engine<HopperGemmKnobs, emit, resolve_knobs>({.name = "hopper_gemm",
                                                       .capability = hopper_capability,
                                                       .knobs = hopper_gemm_knobs,
                                                       .inspect = inspect_hopper_gemm,
                                                       .applies = can_drain});

}  // namespace kiln
