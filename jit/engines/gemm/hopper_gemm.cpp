// The engine of gemm/sm90/hopper_gemm.cuh: the persistent GEMM on wgmma and TMA.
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
    knob(&HopperGemmKnobs::tile_k, "k", {32, 256, 32}, keeps_bits),
    knob(&HopperGemmKnobs::stages, "stages", {2, 16}, keeps_bits),
    knob(&HopperGemmKnobs::consumers, "groups", {1, 3}, keeps_bits),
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

// Beyond its accumulators, a thread needs this many registers for one subtile of a simple epilogue.
constexpr int working_registers = 64;

struct HopperGemmSetup {
  HopperGemmSetup(const FusionGroup& fusion, const HopperGemmKnobs& knobs)
      : loop(Gemm(fusion), knobs, knobs.pingpong != 0, 1),
        epilogue(fusion, StoreSettings::of(knobs, knobs.deferred_stores)) {}

  int staging_bytes() const { return std::max(4 * loop.consumers * epilogue.warp_bytes(), 8); }
  int shared_bytes() const {
    return static_cast<int>(
        round_up(loop.stages * loop.stage_bytes() + staging_bytes() + loop.pipeline_bytes(), 1024));
  }
  int registers() const {
    return std::max(loop.accumulators() + working_registers,
                    loop.registers() + epilogue.deferred_registers());
  }
  // The producers are a warp each, unless a whole warpgroup must give up its registers to the others.
  bool uses_setmaxnreg() const {
    return loop.consumers > 1 &&
           registers() > registers_per_thread(128 * loop.consumers + loop.producer_threads());
  }
  int threads() const { return 128 * loop.consumers + (uses_setmaxnreg() ? 128 : loop.producer_threads()); }

  HopperMainloop loop;
  StoreEpilogue epilogue;
};

// With ping-pong, the other warpgroup hides the stores.
int most_deferred_stores(const FusionGroup& fusion, const HopperGemmKnobs& knobs, int span) {
  if (knobs.pingpong != 0 || !StoreEpilogue::can_defer(fusion, StoreSettings::of(knobs))) return 0;
  const HopperMainloop loop(Gemm(fusion), knobs, false, 1);
  // FP8's scales, each tensor of an epilogue and a group's range of K keep a few registers through the main
  // loop.
  const auto others = std::ssize(fusion.loads) + std::ssize(fusion.reductions) +
                      (loop.gemm.has_form(GroupedMatmulOp::Form::packed_k) ? 1 : 0);
  const int free = (knobs.consumers == 3 ? 152 : 224) - loop.registers();
  const int spare = (loop.promotes() ? std::min(free + (knobs.consumers == 3 ? 0 : 16), 16) : free) -
                    8 * static_cast<int>(others);
  return std::clamp(spare / (knobs.subtile_n / 4), 0, loop.consumer_rows / 64 * (span / knobs.subtile_n));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperGemmKnobs& knobs) {
  const int span = knobs.tile_n / (fusion.dual != nullptr ? 2 : 1);
  derive(knobs, knobs.consumers, knobs.pingpong != 0 || knobs.tile_m % 128 == 0 ? 2 : 1);
  StoreEpilogue::derive(fusion, span, knobs);
  derive(knobs, knobs.tile_k, least_tile_k(fusion));
  const int most_deferred = most_deferred_stores(fusion, knobs, span);
  derive(knobs, knobs.deferred_stores, most_deferred);
  HopperGemmSetup setup(fusion, knobs);
  derive(knobs, knobs.stages,
         (gpu.block_shared_bytes - setup.staging_bytes() - 8) /
             (setup.loop.stage_bytes() + setup.loop.stage_extras()));
  setup.loop.stages = knobs.stages;

  if (knobs.pingpong != 0 && setup.loop.consumers != 2) return "ping-pong takes two warpgroups";
  if (span % 16 != 0) return "for a dual GEMM, n must be a multiple of 32";
  if (Unsupported reason = setup.epilogue.misfit(setup.loop.consumer_rows == 64 ? knobs.tile_m : 64, span))
    return reason;
  if (knobs.deferred_stores > most_deferred)
    return fmt::format("this tile and epilogue can defer at most {} stores (the knob hold)", most_deferred);
  if (setup.loop.accumulators() > 192) return "a thread holds at most 192 accumulators";
  if (setup.loop.registers() > 240) return "the partial accumulators of FP8 do not fit beside the others";
  if (knobs.consumers == 3 && (setup.registers() > 160 || !fusion.quantizations.empty()))
    return "three warpgroups have 160 registers each, and do not quantise";
  if (Unsupported reason = setup.loop.misfit()) return reason;
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const HopperGemmKnobs& knobs, PlanBuilder& plan) {
  const HopperGemmSetup setup(fusion, knobs);
  const HopperMainloop& loop = setup.loop;
  KernelBuilder kernel("gemm/sm90/hopper_gemm.cuh", "HopperGemm");
  kernel.shape.grid[0] =
      min(loop.clusters(), resident_clusters(plan.gpu, loop.cluster_blocks())) * loop.cluster_blocks();
  kernel.shape.threads = setup.threads();
  kernel.shape.shared_bytes = setup.shared_bytes();
  // Room for a second block lets the next kernel's prologue overlap this one's end.
  if (setup.shared_bytes() <= shared_bytes_per_block(plan.gpu, 2) &&
      setup.registers() <= registers_per_thread(2 * setup.threads())) {
    kernel.resident_blocks = 2;
  }
  loop.declare(kernel, fusion, plan);

  kernel.flag("pingpong", knobs.pingpong != 0);
  kernel.flag("setmaxnreg", setup.uses_setmaxnreg());
  setup.epilogue.declare(kernel);

  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * (4 * loop.consumers)});
}

}  // namespace

constinit const Engine engines::hopper_gemm =
    make_engine<HopperGemmKnobs, emit, resolve_knobs>({.name = "hopper_gemm",
                                                       .capability = hopper_capability,
                                                       .knobs = hopper_gemm_knobs,
                                                       .inspect = inspect_hopper_gemm,
                                                       .applies = can_quantize,
                                                       .aligns_operands = true,
                                                       .reads_concat = true});

}  // namespace kiln
