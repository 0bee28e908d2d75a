// The engine of gemm/sm120/sm120_gemm.cuh: the persistent GEMM on block-scaled mma.sync.
#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/blackwell_operands.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/store_epilogue.h"

namespace kiln {
namespace {

constexpr Knob sm120_gemm_knobs[] = {
    knob(&Sm120GemmKnobs::tile_m, "m", {64, 256, 64}, keeps_bits),
    knob(&Sm120GemmKnobs::tile_n, "n", {32, 256, 32}, keeps_bits),
    knob(&Sm120GemmKnobs::stages, "stages", {2, 8}, keeps_bits),
    knob(&Sm120GemmKnobs::pingpong, "pingpong", {0, 1}, keeps_bits),
    knob(&Sm120GemmKnobs::raster_group, "band", {1, 64}, keeps_bits),
    knob(&Sm120GemmKnobs::store_buffers, "buffers", {0, 8}, keeps_bits),
    knob(&Sm120GemmKnobs::subtile_n, "drain", {16, 128, 16}, keeps_bits),
    knob(&Sm120GemmKnobs::store_order, "retire", {0, 1}, keeps_bits),
    knob(&Sm120GemmKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

Unsupported inspect_sm120_gemm(const FusionGroup& fusion) {
  const Gemm gemm(fusion);
  if (gemm.a.transposed() || gemm.b.transposed()) return "it needs operands that are contiguous along k";
  return inspect_blackwell_operands(fusion);
}

struct Sm120GemmSetup {
  static constexpr int consumer_warps = 8;

  Sm120GemmSetup(const FusionGroup& fusion, const Sm120GemmKnobs& chosen)
      : knobs(chosen),
        operands(fusion, knobs.tile_m, knobs.tile_n),
        epilogue(fusion, StoreSettings::of(knobs)) {}

  int consumer_rows() const { return knobs.pingpong != 0 ? knobs.tile_m : knobs.tile_m / 2; }
  int staging_bytes() const { return std::max(consumer_warps * epilogue.warp_bytes(), 16); }
  int shared_bytes() const {
    return static_cast<int>(round_up(knobs.stages * operands.stage_bytes() + staging_bytes(), 1024));
  }

  const Sm120GemmKnobs& knobs;
  BlackwellOperands operands;
  StoreEpilogue epilogue;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, Sm120GemmKnobs& knobs) {
  StoreEpilogue::derive(fusion, knobs.tile_n / Gemm(fusion).b.duals(), knobs);
  const Sm120GemmSetup setup(fusion, knobs);
  derive(knobs, knobs.stages,
         (gpu.block_shared_bytes - setup.staging_bytes()) / setup.operands.stage_bytes());

  if (setup.consumer_rows() % 64 != 0) return "without ping-pong, m must be a multiple of 128";
  if (setup.consumer_rows() * knobs.tile_n > 128 * 128) return "a thread holds at most 128 accumulators";
  if (Unsupported reason =
          setup.epilogue.misfit(setup.consumer_rows() == 64 ? knobs.tile_m : 64, setup.operands.span()))
    return reason;
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const Sm120GemmKnobs& knobs, PlanBuilder& plan) {
  const Sm120GemmSetup setup(fusion, knobs);
  KernelBuilder kernel("gemm/sm120/sm120_gemm.cuh", "Sm120Gemm");
  kernel.shape.grid[0] = plan.blocks_for(setup.operands.tiles(), 1);
  kernel.shape.threads = 3 * 128;
  kernel.shape.shared_bytes = setup.shared_bytes();
  kernel.shape.dependent = knobs.pdl != 0;
  setup.operands.declare(kernel, plan);
  kernel.constants({{"stages", knobs.stages},
                    {"consumers", Sm120GemmSetup::consumer_warps / 4},
                    {"consumer_rows", setup.consumer_rows()}});
  kernel.flag("pingpong", knobs.pingpong != 0);
  kernel.flag("setmaxnreg", true);
  kernel.size("raster_group", knobs.raster_group);
  setup.epilogue.declare(kernel);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * Sm120GemmSetup::consumer_warps});
}

}  // namespace

constinit const Engine engines::sm120_gemm =
    make_engine<Sm120GemmKnobs, emit, resolve_knobs>({.name = "sm120_gemm",
                                                      .capability = {FusionKind::matmul,
                                                                     {Arch::sm120},
                                                                     {DType::e4m3, DType::e5m2, DType::e2m1},
                                                                     scalar_dtypes},
                                                      .knobs = sm120_gemm_knobs,
                                                      .inspect = inspect_sm120_gemm,
                                                      .applies = can_quantize,
                                                      .is_unproven = true});

}  // namespace kiln
