// The engine of gemm/sm90/hopper_split.cuh: few rows, or a depth that is split within a cluster.
#include "jit/codegen/epilogue.h"
#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/hopper_mainloop.h"

namespace kiln {
namespace {

constexpr Knob knob_domains[] = {
    {"m", 64, 64, 256, 64},  // wgmma's rows: with `swap`, the result's columns
    {"n", 64, 8, 256, 8},
    {"k", Knob::derived, 64, 512, 64},
    {"stages", Knob::derived, 2, 16},  // as many as fit in half an SM, or else in a whole one
    {"groups", Knob::derived, 1, 3},
    {"swap", 1, 0, 1},
    {"split", 1, 1, 8},
    {"cluster_m", 1, 1, 4},
    {"cluster_n", 1, 1, 4},
    {"band", 8, 1, 64},
    {"once", 0, 0, 2},  // 1: the m side's operand is read once, and should leave L2 first; 2: the n side's
    {"dependent", 1, 0, 1},
};

struct Layout {
  Layout(const FusionGroup& fusion, const Knobs& knobs)
      : swapped(knobs["swap"] != 0),
        loop(swapped ? Gemm(fusion).transposed() : Gemm(fusion), knobs, false, knobs["split"]) {}

  int shared_bytes() const {
    const int partial = 4 * (swapped ? loop.tile_n * (loop.tile_m + 4) : loop.tile_m * (loop.tile_n + 8));
    return static_cast<int>(round_up(std::max(loop.stages * loop.stage_bytes(), partial), 1024) +
                            round_up(loop.ring_bytes(), 1024));
  }
  int threads() const { return 128 * loop.groups + loop.loader_threads(); }
  // The epilogue runs once the accumulators are gone, so the main loop's needs are all that count.
  bool has_registers_for(int blocks) const {
    return loop.registers() <= registers_per_thread(blocks * threads());
  }

  bool swapped;
  HopperMainloop loop;
};

Unsupported inspect(const FusionGroup& fusion) {
  return fusion.grouping ? "it takes no groups" : inspect_hopper_gemm(fusion);
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, Knobs& knobs) {
  knobs.derive("groups", knobs["m"] == 256 ? 2 : knobs["m"] / 64);
  knobs.derive("k", least_stage_depth(fusion));
  Layout layout(fusion, knobs);
  knobs.derive("stages", stages_that_fit(gpu, layout.loop.stage_bytes() + layout.loop.stage_extras(),
                                         layout.has_registers_for(2)));
  layout.loop.stages = knobs["stages"];

  if (Unsupported reason = layout.loop.misfit()) return reason;
  if (!layout.has_registers_for(1)) return "the accumulators do not fit in registers";
  return shared_memory_misfit(layout.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const Knobs& knobs, PlanBuilder& plan) {
  const Layout layout(fusion, knobs);
  KernelBuilder kernel("gemm/sm90/hopper_split.cuh", "HopperSplit");
  kernel.shape.grid[0] = layout.loop.clusters() * layout.loop.cluster_blocks();
  kernel.shape.threads = layout.threads();
  kernel.shape.shared_bytes = layout.shared_bytes();
  if (layout.shared_bytes() <= shared_bytes_per_block(plan.gpu, 2) && layout.has_registers_for(2))
    kernel.resident_blocks = 2;
  layout.loop.declare(kernel, fusion, knobs, plan);

  kernel.flag("swapped", layout.swapped);
  render_epilogue(kernel, fusion, Gemm(fusion).frame);
  add_step_with_reductions(plan, kernel, fusion, 4 * layout.loop.groups);
}

}  // namespace

constinit const Engine engines::hopper_split{"hopper_split", hopper_capability, knob_domains,
                                             inspect,        resolve_knobs,     emit};

}  // namespace kiln
