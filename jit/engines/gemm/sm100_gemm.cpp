// The engine of gemm/sm100/sm100_gemm.cuh: the persistent GEMM on tcgen05.
#include <bit>

#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/blackwell_operands.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/store_epilogue.h"

namespace kiln {
namespace {

constexpr Knob sm100_gemm_knobs[] = {
    knob(&Sm100GemmKnobs::tile_n, "n", {32, 256, 32}, keeps_bits),
    knob(&Sm100GemmKnobs::blocks, "blocks", {1, 2}, keeps_bits),
    knob(&Sm100GemmKnobs::stages, "stages", {2, 12}, keeps_bits),
    knob(&Sm100GemmKnobs::accumulators, "accumulators", {1, 2}, keeps_bits),
    knob(&Sm100GemmKnobs::raster_group, "band", {1, 64}, keeps_bits),
    knob(&Sm100GemmKnobs::store_buffers, "buffers", {0, 8}, keeps_bits),
    knob(&Sm100GemmKnobs::subtile_n, "drain", {16, 128, 16}, keeps_bits),
    knob(&Sm100GemmKnobs::store_order, "retire", {0, 1}, keeps_bits),
    knob(&Sm100GemmKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

struct Sm100GemmSetup {
  static constexpr int block_rows = 128, store_warps = 8, most_columns = 512;

  Sm100GemmSetup(const FusionGroup& fusion, const Sm100GemmKnobs& chosen)
      : knobs(chosen),
        operands(fusion, block_rows, knobs.tile_n, knobs.blocks),
        epilogue(fusion, StoreSettings::of(knobs)) {}

  // With the barriers of two accumulators, and the address of tensor memory.
  int fixed_bytes() const { return std::max(store_warps * epilogue.warp_bytes(), 16) + 2 * 16 + 4; }
  int shared_bytes() const {
    return static_cast<int>(round_up(knobs.stages * operands.stage_bytes() + fixed_bytes(), 1024));
  }
  int stage_columns() const { return 4 * operands.scale_chunks(); }
  int columns(int accumulators) const { return accumulators * knobs.tile_n + knobs.stages * stage_columns(); }

  const Sm100GemmKnobs& knobs;
  BlackwellOperands operands;
  StoreEpilogue epilogue;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, Sm100GemmKnobs& knobs) {
  constexpr int most_columns = Sm100GemmSetup::most_columns;
  StoreEpilogue::derive(fusion, knobs.tile_n / Gemm(fusion).b.duals(), knobs);
  const Sm100GemmSetup setup(fusion, knobs);
  derive(knobs, knobs.stages,
         std::min((gpu.block_shared_bytes - setup.fixed_bytes()) / setup.operands.stage_bytes(),
                  (most_columns - knobs.tile_n) / std::max(setup.stage_columns(), 1)));
  derive(knobs, knobs.accumulators, setup.columns(2) <= most_columns ? 2 : 1);

  if (setup.columns(knobs.accumulators) > most_columns)
    return "the accumulators and the stages' scales do not fit in tensor memory";
  if (setup.operands.gemm.has_block_scales() && knobs.tile_n % 64 != 0)
    return "with block scales, n must be a multiple of 64";
  if (knobs.blocks > gpu.sm_count) return "a pair needs two SMs";
  if (Unsupported reason = setup.epilogue.misfit(Sm100GemmSetup::block_rows, setup.operands.span()))
    return reason;
  if (Unsupported reason = setup.operands.misfit()) return reason;
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const Sm100GemmKnobs& knobs, PlanBuilder& plan) {
  const Sm100GemmSetup setup(fusion, knobs);
  KernelBuilder kernel("gemm/sm100/sm100_gemm.cuh", "Sm100Gemm");
  kernel.shape.grid[0] =
      min(setup.operands.tiles(), resident_clusters(plan.gpu, knobs.blocks)) * knobs.blocks;
  kernel.shape.cluster = knobs.blocks;
  kernel.shape.threads = 3 * 128;
  kernel.shape.shared_bytes = setup.shared_bytes();
  kernel.shape.dependent = knobs.pdl != 0;
  setup.operands.declare(kernel, plan);
  kernel.constants(
      {{"blocks", knobs.blocks},
       {"stages", knobs.stages},
       {"accumulators", knobs.accumulators},
       {"tensor_columns", static_cast<int>(std::bit_ceil<unsigned>(setup.columns(knobs.accumulators)))},
       {"consumers", Sm100GemmSetup::store_warps / 4},
       {"consumer_rows", 64}});
  kernel.size("raster_group", knobs.raster_group);
  setup.epilogue.declare(kernel);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * Sm100GemmSetup::store_warps});
}

}  // namespace

constinit const Engine engines::sm100_gemm = make_engine<Sm100GemmKnobs, emit, resolve_knobs>(
    {.name = "sm100_gemm",
     .capability = {FusionKind::matmul, {Arch::sm100}, tensor_core_dtypes, scalar_dtypes},
     .knobs = sm100_gemm_knobs,
     .inspect = inspect_blackwell_operands,
     .applies = can_quantize,
     .aligns_operands = true,
     .is_unproven = true});

}  // namespace kiln
