// The engine of gemm/sm80/mma_stream.cuh: few rows, against weights that go straight to registers.
#include <algorithm>

#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/mma_common.h"

namespace kiln {
namespace {

constexpr Knob mma_stream_knobs[] = {
    knob(&MmaStreamKnobs::tile_m, "m", {8, 32, 8}, keeps_bits),
    knob(&MmaStreamKnobs::tile_n, "n", {16, 128, 16}, keeps_bits),
    knob(&MmaStreamKnobs::tile_k, "k", {64, 128, 64}, changes_bits),
    knob(&MmaStreamKnobs::warps, "warps", {1, 16}, changes_bits),
    knob(&MmaStreamKnobs::blocks_per_sm, "resident", {1, 8}, changes_bits),
    knob(&MmaStreamKnobs::swap_ab, "swap", {0, 1}, keeps_bits),
    knob(&MmaStreamKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

// For addresses and widened pairs, beyond a thread's accumulators and steps.
constexpr int working_registers = 44;

// The depths that one lane holds side by side: 16 bytes of the narrower operand.
int run_depth(const Gemm& gemm) {
  return 128 / std::min(dtype_bits(gemm.a.operand.dtype), dtype_bits(gemm.b.operand.dtype));
}

Unsupported inspect_mma_stream(const FusionGroup& fusion) {
  if (Unsupported reason = inspect_tensor_core_operands(fusion)) return reason;
  const Gemm gemm(fusion);
  if (gemm.a.transposed() || gemm.b.transposed()) return "it needs operands that are contiguous along k";
  if (gemm.k().as_constant().value_or(1) % run_depth(gemm) != 0)
    return fmt::format("it needs a fixed depth that is a multiple of {}", run_depth(gemm));
  return std::nullopt;
}

struct MmaStreamSetup : MmaGemmLayout {
  MmaStreamSetup(const FusionGroup& fusion, const MmaStreamKnobs& knobs)
      : MmaGemmLayout(knobs.swap_ab != 0 ? Gemm(fusion).transposed() : Gemm(fusion), knobs, true),
        warps(knobs.warps) {}

  int shared_bytes() const { return warps * tile_m * std::max(tile_k * a.bits() / 8, 4 * (tile_n + 4)); }

  // A thread holds its accumulators, one step's rows, and two steps' weights and scales.
  int registers() const {
    const auto scales = [&](const FactorFormat& format) {
      if (format.scaling == FactorFormat::Scaling::sums) return 2;
      return format.block == 0 ? 0 : tile_k / 4 / std::min(format.block, run_depth(gemm));
    };
    const int step = tile_m / 8 * scales(a) + tile_n / 8 * (tile_k * b.bits() / 128 + scales(b));
    return tile_m * tile_n / 32 * (scales_sums() ? 2 : 1) + tile_m * tile_k / 64 + 2 * step +
           working_registers;
  }
  bool has_room_for(int blocks, const GpuProfile& gpu) const {
    return registers() <= registers_per_thread(blocks * 32 * warps) &&
           shared_bytes() <= shared_bytes_per_block(gpu, blocks);
  }

  int warps;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, MmaStreamKnobs& knobs) {
  const Gemm gemm(fusion);
  if (knobs.swap_ab != 0 && (gemm.b.dual || gemm.has_grouped_rows()))
    return "twin products and grouped rows cannot be swapped";
  derive(knobs, knobs.tile_k, run_depth(gemm) == 8 ? 64 : 128);
  const MmaStreamSetup layout(fusion, knobs);
  if (layout.tile_k % (4 * run_depth(gemm)) != 0) return "with e2m1, k must be a multiple of 128";
  for (const FactorFormat* format : {&layout.a, &layout.b}) {
    if (format->scaling == FactorFormat::Scaling::sums && format->block % layout.tile_k != 0)
      return "scales that cannot be applied exactly in 16 bits need blocks that are multiples of k";
  }
  int blocks = 1;
  while (layout.has_room_for(blocks + 1, gpu)) ++blocks;
  derive(knobs, knobs.blocks_per_sm, blocks);
  if (layout.registers() > registers_per_thread(knobs.blocks_per_sm * 32 * layout.warps))
    return "two steps of the tile do not fit in registers";
  return shared_memory_misfit(layout.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const MmaStreamKnobs& knobs, PlanBuilder& plan) {
  const MmaStreamSetup layout(fusion, knobs);
  KernelBuilder kernel("gemm/sm80/mma_stream.cuh", "MmaStream");
  kernel.shape.threads = 32 * layout.warps;
  kernel.shape.shared_bytes = layout.shared_bytes();
  kernel.resident_blocks = knobs.blocks_per_sm;
  kernel.constant("run", run_depth(layout.gemm));
  layout.add_step(kernel, fusion, plan);
}

}  // namespace

constinit const Engine engines::mma_stream =
    make_engine<MmaStreamKnobs, emit, resolve_knobs>({.name = "mma_stream",
                                                      .capability = mma_capability,
                                                      .knobs = mma_stream_knobs,
                                                      .inspect = inspect_mma_stream});

}  // namespace kiln
