// The engine of gemm/sm80/mma_gemm.cuh: the product on mma.sync and cp.async.
#include <algorithm>
#include <bit>

#include "jit/codegen/occupancy.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/mma_common.h"

namespace kiln {
namespace {

constexpr Knob mma_gemm_knobs[] = {
    knob(&MmaGemmKnobs::tile_m, "m", {16, 256, 16}, keeps_bits),
    knob(&MmaGemmKnobs::tile_n, "n", {16, 256, 16}, keeps_bits),
    knob(&MmaGemmKnobs::tile_k, "k", {32, 512, 32}, changes_bits),
    knob(&MmaGemmKnobs::stages, "stages", {2, 8}, keeps_bits),
    knob(&MmaGemmKnobs::warps_m, "warps_m", {1, 8}, keeps_bits),
    knob(&MmaGemmKnobs::warps_n, "warps_n", {1, 8}, keeps_bits),
    knob(&MmaGemmKnobs::warps_k, "warps_k", {1, 8}, changes_bits),
    knob(&MmaGemmKnobs::widen, "widen", {0, 1}, changes_bits),
    knob(&MmaGemmKnobs::raster_group, "band", {1, 64}, keeps_bits),
    knob(&MmaGemmKnobs::pdl, "dependent", {0, 1}, keeps_bits),
};

// Ada's tensor cores keep about 14 bits of a sum of FP8 products, so f32 takes over this often.
constexpr int fp8_period = 128;
// For addresses and counters, beyond a thread's accumulators and two slices of its operands.
constexpr int working_registers = 56;

bool is_power_of_two(int value) { return std::has_single_bit(static_cast<unsigned>(value)); }

struct MmaGemmSetup : MmaGemmLayout {
  MmaGemmSetup(const FusionGroup& fusion, const MmaGemmKnobs& knobs)
      : MmaGemmLayout(Gemm(fusion), knobs, knobs.widen != 0),
        stages(knobs.stages),
        warps_m(knobs.warps_m),
        warps_n(knobs.warps_n),
        warps_k(knobs.warps_k) {}

  int threads() const { return 32 * warps_m * warps_n * warps_k; }
  int slice_depth() const { return 256 / dtype_bits(a.element); }
  bool has_period() const { return scales_sums() || dtype_bits(a.element) == 8; }

  bool has_many_scales() const { return (a.block > 0 && b.block > 0) || std::max(a.block, b.block) == 16; }
  // A thread has no registers for 64 x 64.
  bool is_crowded() const { return has_period() || has_many_scales(); }

  // The depth after which a second set of accumulators is added to the first; 0 if there is none.
  int period() const {
    if (!has_period()) return 0;
    int depth = std::min(tile_k / warps_k, fp8_period);
    for (const FactorFormat* format : {&a, &b}) {
      if (format->scaling == FactorFormat::Scaling::sums) depth = std::min(depth, format->block);
    }
    return depth;
  }

  int stage_bytes() const {
    const auto bytes = [&](const FactorFormat& format, int extent) {
      const std::int64_t scales = format.block == 0 ? 0 : ceil_div(tile_k, format.block) | 1;
      return round_up(extent * (tile_k * format.bits() / 8 + 4 * scales), 128);
    };
    return static_cast<int>(bytes(a, tile_m) + bytes(b, tile_n));
  }
  int sums_bytes() const { return 4 * warps_k * tile_m * (tile_n + 8); }
  int shared_bytes() const { return std::max(stages * stage_bytes(), sums_bytes()); }

  bool has_registers_for(int blocks) const {
    const int rows = tile_m / warps_m;
    const int columns = tile_n / warps_n;
    const int accumulators = rows * columns / 32 * (has_period() ? 2 : 1);
    const int scales = has_many_scales() && !has_period() ? (rows + columns) / 4 : 0;
    return accumulators + scales + (rows + columns) / 2 + working_registers <=
           registers_per_thread(blocks * threads());
  }

  Unsupported misfit() const {
    if (!is_power_of_two(threads()) || threads() < 64 || threads() > 512)
      return "a block has 2, 4, 8 or 16 warps";
    if (tile_m % (16 * warps_m) != 0 || tile_n % (16 * warps_n) != 0)
      return "each warp takes a multiple of 16 rows and of 16 columns";
    if (!is_power_of_two(tile_k) || tile_k < warps_k * slice_depth())
      return fmt::format("k must be a power of two that gives each warp a depth of {} or more",
                         slice_depth());
    const auto is_uneven = [](const Factor& factor, int extent) {
      return factor.transposed() && (!is_power_of_two(extent) || extent < 16);
    };
    if (is_uneven(gemm.a, tile_m) || is_uneven(gemm.b, span()))
      return "an operand that is not contiguous along k needs a tile that is a power of two from 16 up";
    if (!has_registers_for(1)) return "a warp's part of the tile does not fit in registers";
    return std::nullopt;
  }

  int stages;
  int warps_m, warps_n, warps_k;
};

// Warps take 64 x 64 where they can, since that reads shared memory least. Small tiles get four warps by
// dividing the depth.
void derive_warps(const FusionGroup& fusion, MmaGemmKnobs& knobs) {
  const MmaGemmSetup layout(fusion, knobs);
  derive(knobs, knobs.warps_m, layout.tile_m / 64);
  derive(knobs, knobs.warps_n, layout.tile_n / (layout.is_crowded() ? 32 : 64));
  derive(knobs, knobs.warps_k, 4 / (knobs.warps_m * knobs.warps_n));
  derive(knobs, knobs.tile_k, layout.slice_depth() * std::max(4, 2 * knobs.warps_k));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, MmaGemmKnobs& knobs) {
  const bool takes_fp8 = multiplies_fp8(Gemm(fusion), gpu);
  derive(knobs, knobs.widen, takes_fp8 ? 0 : 1);
  if (knobs.widen == 0 && !takes_fp8)
    return "widen=0 needs sm_89 or later, and FP8 operands that are contiguous along k, in blocks of 32 or "
           "more";
  derive_warps(fusion, knobs);
  MmaGemmSetup layout(fusion, knobs);
  if (Unsupported reason = layout.misfit()) return reason;

  const int half = shared_bytes_per_block(gpu, 2);
  const bool shares_sm =
      std::max(3 * layout.stage_bytes(), layout.sums_bytes()) <= half && layout.has_registers_for(2);
  derive(knobs, knobs.stages,
         std::min((shares_sm ? half : gpu.block_shared_bytes) / layout.stage_bytes(), 4));
  layout.stages = knobs.stages;
  return shared_memory_misfit(layout.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const MmaGemmKnobs& knobs, PlanBuilder& plan) {
  const MmaGemmSetup layout(fusion, knobs);
  KernelBuilder kernel("gemm/sm80/mma_gemm.cuh", "MmaGemm");
  kernel.shape.threads = layout.threads();
  kernel.shape.shared_bytes = layout.shared_bytes();
  for (const int blocks : {2, 3, 4}) {
    if (layout.shared_bytes() <= shared_bytes_per_block(plan.gpu, blocks) && layout.has_registers_for(blocks))
      kernel.resident_blocks = blocks;
  }
  kernel.constants({{"stages", knobs.stages},
                    {"warps_m", knobs.warps_m},
                    {"warps_n", knobs.warps_n},
                    {"warps_k", knobs.warps_k}});
  kernel.constant("period", layout.period());
  kernel.size("band", knobs.raster_group);
  layout.add_step(kernel, fusion, plan);
}

}  // namespace

constinit const Engine engines::mma_gemm =
    make_engine<MmaGemmKnobs, emit, resolve_knobs>({.name = "mma_gemm",
                                                    .capability = mma_capability,
                                                    .knobs = mma_gemm_knobs,
                                                    .inspect = inspect_tensor_core_operands});

}  // namespace kiln
