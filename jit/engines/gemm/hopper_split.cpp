// The engine of gemm/sm90/hopper_split.cuh: few rows, or split-K within a cluster.
#include "jit/codegen/epilogue.h"
#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/hopper_mainloop.h"
#include "jit/engines/gemm/knobs.h"

namespace kiln {
namespace {

constexpr Knob hopper_split_knobs[] = {
    knob(&HopperSplitKnobs::tile_m, "m", {64, 256, 64}, keeps_bits),
    knob(&HopperSplitKnobs::tile_n, "n", {8, 256, 8}, keeps_bits),
    knob(&HopperSplitKnobs::tile_k, "k", {32, 512, 32}, keeps_bits),
    knob(&HopperSplitKnobs::stages, "stages", {2, 16}, keeps_bits),
    knob(&HopperSplitKnobs::consumers, "groups", {1, 3}, keeps_bits),
    knob(&HopperSplitKnobs::swap_ab, "swap", {0, 1}, keeps_bits),
    knob(&HopperSplitKnobs::split_k, "split", {1, 8}, splits_sum),
    knob(&HopperSplitKnobs::cluster_m, "cluster_m", {1, 4}, keeps_bits),
    knob(&HopperSplitKnobs::cluster_n, "cluster_n", {1, 4}, keeps_bits),
    knob(&HopperSplitKnobs::raster_group, "band", {1, 64}, keeps_bits),
    knob(&HopperSplitKnobs::evict_first, "once", {0, 2}, keeps_bits),
    knob(&HopperSplitKnobs::pdl, "dependent", {0, 1}, keeps_bits),
    knob(&HopperSplitKnobs::flex, "flex", {0, 128, 8}, keeps_bits),
};

struct HopperSplitSetup {
  HopperSplitSetup(const FusionGroup& fusion, const HopperSplitKnobs& knobs)
      : swap_ab(knobs.swap_ab != 0),
        loop(swap_ab ? Gemm(fusion).transposed() : Gemm(fusion), knobs, false, knobs.split_k) {
    loop.flex = knobs.flex;
  }

  int shared_bytes() const {
    const int partial = 4 * (swap_ab ? loop.tile_n * (loop.tile_m + 4) : loop.tile_m * (loop.tile_n + 8));
    return static_cast<int>(round_up(std::max(loop.stages * loop.stage_bytes(), partial), 1024) +
                            round_up(loop.pipeline_bytes(), 1024));
  }
  int threads() const { return 128 * loop.consumers + loop.producer_threads(); }
  // The epilogue runs once the accumulators are gone, so the main loop's needs are all that count.
  bool has_registers_for(int blocks) const {
    return loop.registers() <= registers_per_thread(blocks * threads());
  }

  bool swap_ab;
  HopperMainloop loop;
};

Unsupported inspect_hopper_split(const FusionGroup& fusion) {
  return fusion.grouping ? "it takes no groups" : inspect_hopper_gemm(fusion);
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperSplitKnobs& knobs) {
  derive(knobs, knobs.consumers, knobs.tile_m == 256 ? 2 : knobs.tile_m / 64);
  derive(knobs, knobs.tile_k, least_tile_k(fusion));
  HopperSplitSetup setup(fusion, knobs);
  derive(
      knobs, knobs.stages,
      stages_that_fit(gpu, setup.loop.stage_bytes() + setup.loop.stage_extras(), setup.has_registers_for(2)));
  setup.loop.stages = knobs.stages;

  const Gemm& gemm = setup.loop.gemm;
  if (knobs.flex > 0 &&
      (!setup.swap_ab || setup.loop.promotes() || gemm.b.transposed() || knobs.flex >= knobs.tile_n))
    return "flex must be under n, and needs swap=1 and rows of 16 bits or more that are contiguous along k";
  if (knobs.flex > 0 && !gemm.b.operand.is_strided()) return "flexible tiles cannot follow a concat";
  if (Unsupported reason = setup.loop.misfit()) return reason;
  if (!setup.has_registers_for(1)) return "the accumulators do not fit in registers";
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const HopperSplitKnobs& knobs, PlanBuilder& plan) {
  const HopperSplitSetup setup(fusion, knobs);
  KernelBuilder kernel("gemm/sm90/hopper_split.cuh", "HopperSplit");
  kernel.shape.grid[0] = setup.loop.clusters() * setup.loop.cluster_blocks();
  kernel.shape.threads = setup.threads();
  kernel.shape.shared_bytes = setup.shared_bytes();
  if (setup.shared_bytes() <= shared_bytes_per_block(plan.gpu, 2) && setup.has_registers_for(2))
    kernel.resident_blocks = 2;
  setup.loop.declare(kernel, fusion, plan);

  kernel.constant("least_n", knobs.tile_n - knobs.flex);
  kernel.flag("swap_ab", setup.swap_ab);
  render_epilogue(kernel, fusion, Gemm(fusion).frame);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * (4 * setup.loop.consumers)});
}

}  // namespace

constinit const Engine engines::hopper_split =
    make_engine<HopperSplitKnobs, emit, resolve_knobs>({.name = "hopper_split",
                                                        .capability = hopper_capability,
                                                        .knobs = hopper_split_knobs,
                                                        .inspect = inspect_hopper_split,
                                                        .aligns_operands = true,
                                                        .reads_concat = true,
                                                        .rounds_like = &engines::hopper_gemm});

}  // namespace kiln
