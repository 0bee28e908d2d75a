// The two engines on mma.sync: gemm/sm80/mma_gemm.cuh, and gemm/sm80/mma_stream.cuh for few rows.
#include <algorithm>
#include <bit>
#include <utility>

#include "jit/codegen/epilogue.h"
#include "jit/codegen/occupancy.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/gemm/gemm.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr Capability mma_capability{
    .kind = FusionKind::matmul,
    .architectures = every_architecture,
    .input_dtypes = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2, DType::e2m1},
    .output_dtypes = scalar_dtypes,
};

struct MmaSetup {
  MmaSetup(Gemm oriented, const auto& knobs, bool widened)
      : gemm(std::move(oriented)),
        a(gemm.a, widened ? widened_dtype(gemm) : gemm.a.operand.dtype),
        b(gemm.b, widened ? widened_dtype(gemm) : gemm.b.operand.dtype),
        tile_m(knobs.tile_m),
        tile_n(knobs.tile_n),
        tile_k(knobs.tile_k),
        pdl(knobs.pdl != 0) {}

  int span() const { return tile_n / gemm.b.duals(); }
  bool scales_sums() const {
    return a.scaling == OperandFormat::Scaling::sums || b.scaling == OperandFormat::Scaling::sums;
  }

  // Declares the operands and the epilogue of a kernel whose threads and resident blocks are set, and adds
  // it.
  void add_step(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const;

  Gemm gemm;
  OperandFormat a, b;
  int tile_m, tile_n, tile_k;
  bool pdl;
};

bool is_constant(const Operand& operand) {
  return operand.constant && (operand.scales.empty() || operand.scales[0].operand.constant);
}

bool is_constant(const GemmOperand& factor) {
  return is_constant(factor.operand) && (!factor.dual || is_constant(*factor.dual));
}

// Whether its contiguous axis may end within 16 bytes.
bool is_ragged(const GemmOperand& factor) {
  const Expr& extent = (factor.transposed() ? factor.outer : factor.k).extent;
  return extent.as_constant().value_or(1) * dtype_bits(factor.operand.dtype) % 128 != 0;
}

void MmaSetup::add_step(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const {
  const Expr tiles = gemm.tiles(tile_m, span());
  kernel.shape.grid[0] = plan.blocks_for(tiles, kernel.resident_blocks);
  kernel.shape.dependent = pdl;
  kernel.constant("tile_m", tile_m);
  kernel.constant("tile_n", tile_n);
  kernel.constant("tile_k", tile_k);
  kernel.size("k", gemm.k());
  render_epilogue(kernel, fusion, gemm.frame);

  const auto declare_side = [&](std::string_view type, const std::string& name, const Operand& operand) {
    const bool is_a = type == "A";
    const GemmOperand& factor = is_a ? gemm.a : gemm.b;
    const Frame frame{gemm.frame.batch, factor.outer, factor.k};
    const std::string_view outer = is_a ? "params.rows" : "params.columns";
    const std::string format = (is_a ? a : b).render(kernel, name, operand, frame, outer);
    kernel.member(fmt::format(R"(struct {} {{
  static constexpr int extent = {}, span = {};
  static constexpr bool transposed = {}, ragged = {}, constant = {};
{}  static auto data(const Params& params, const Position<batch_axes>& at) {{
    return {};
  }}
}};)",
                              type, is_a ? tile_m : tile_n, is_a ? tile_m : span(), factor.transposed(),
                              is_ragged(factor), is_constant(factor), format,
                              render_view(kernel, name, stored_bytes(operand), frame, outer, "params.k")));
  };
  declare_side("A", "a", gemm.a.operand);
  declare_side("B", "b", gemm.b.operand);
  if (gemm.b.dual) declare_side("Dual", "dual", *gemm.b.dual);

  plan.limit("the GEMM's k", gemm.k(), 0, most_k);
  plan.limit("the number of tiles", tiles);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * (kernel.shape.threads / 32)});
}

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

// Ada's tensor cores keep about 14 bits of a sum of FP8 products, so sums are promoted to f32 this often.
constexpr int fp8_promotion_k = 128;
// For addresses and counters, beyond a thread's accumulators and two slices of its operands.
constexpr int gemm_working_registers = 56;

bool is_power_of_two(int value) { return std::has_single_bit(static_cast<unsigned>(value)); }

struct MmaGemmSetup : MmaSetup {
  MmaGemmSetup(const FusionGroup& fusion, const MmaGemmKnobs& knobs)
      : MmaSetup(Gemm(fusion), knobs, knobs.widen != 0),
        stages(knobs.stages),
        warps_m(knobs.warps_m),
        warps_n(knobs.warps_n),
        warps_k(knobs.warps_k) {}

  int threads() const { return 32 * warps_m * warps_n * warps_k; }
  int slice_k() const { return 256 / dtype_bits(a.element); }
  bool promotes() const { return scales_sums() || dtype_bits(a.element) == 8; }

  bool has_many_scales() const { return (a.block > 0 && b.block > 0) || std::max(a.block, b.block) == 16; }
  // Whether a warp tile of 64 x 64 would spill.
  bool is_crowded() const { return promotes() || has_many_scales(); }

  // The K after which partial sums are promoted; 0 if they never are.
  int promotion_k() const {
    if (!promotes()) return 0;
    int k = std::min(tile_k / warps_k, fp8_promotion_k);
    for (const OperandFormat* format : {&a, &b}) {
      if (format->scaling == OperandFormat::Scaling::sums) k = std::min(k, format->block);
    }
    return k;
  }

  int stage_bytes() const {
    const auto bytes = [&](const OperandFormat& format, int extent) {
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
    const int accumulators = rows * columns / 32 * (promotes() ? 2 : 1);
    const int scales = has_many_scales() && !promotes() ? (rows + columns) / 4 : 0;
    return accumulators + scales + (rows + columns) / 2 + gemm_working_registers <=
           registers_per_thread(blocks * threads());
  }

  Unsupported misfit() const {
    if (!is_power_of_two(threads()) || threads() < 64 || threads() > 512)
      return "a block has 2, 4, 8 or 16 warps";
    if (tile_m % (16 * warps_m) != 0 || tile_n % (16 * warps_n) != 0)
      return "each warp takes a multiple of 16 rows and of 16 columns";
    if (!is_power_of_two(tile_k) || tile_k < warps_k * slice_k())
      return fmt::format("k must be a power of two that gives each warp {} or more of it", slice_k());
    const auto is_uneven = [](const GemmOperand& factor, int extent) {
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
// dividing K.
void derive_warps(const FusionGroup& fusion, MmaGemmKnobs& knobs) {
  const MmaGemmSetup setup(fusion, knobs);
  derive(knobs, knobs.warps_m, setup.tile_m / 64);
  derive(knobs, knobs.warps_n, setup.tile_n / (setup.is_crowded() ? 32 : 64));
  derive(knobs, knobs.warps_k, 4 / (knobs.warps_m * knobs.warps_n));
  derive(knobs, knobs.tile_k, setup.slice_k() * std::max(4, 2 * knobs.warps_k));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, MmaGemmKnobs& knobs) {
  const bool takes_fp8 = multiplies_fp8(Gemm(fusion), gpu);
  derive(knobs, knobs.widen, takes_fp8 ? 0 : 1);
  if (knobs.widen == 0 && !takes_fp8)
    return "widen=0 needs sm_89 or later, and FP8 operands that are contiguous along k, in blocks of 32 or "
           "more";
  derive_warps(fusion, knobs);
  MmaGemmSetup setup(fusion, knobs);
  if (Unsupported reason = setup.misfit()) return reason;

  const int half = shared_bytes_per_block(gpu, 2);
  const bool shares_sm =
      std::max(3 * setup.stage_bytes(), setup.sums_bytes()) <= half && setup.has_registers_for(2);
  derive(knobs, knobs.stages, std::min((shares_sm ? half : gpu.block_shared_bytes) / setup.stage_bytes(), 4));
  setup.stages = knobs.stages;
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const MmaGemmKnobs& knobs, PlanBuilder& plan) {
  const MmaGemmSetup setup(fusion, knobs);
  KernelBuilder kernel("gemm/sm80/mma_gemm.cuh", "MmaGemm");
  kernel.shape.threads = setup.threads();
  kernel.shape.shared_bytes = setup.shared_bytes();
  for (const int blocks : {2, 3, 4}) {
    if (setup.shared_bytes() <= shared_bytes_per_block(plan.gpu, blocks) && setup.has_registers_for(blocks))
      kernel.resident_blocks = blocks;
  }
  kernel.constants({{"stages", knobs.stages},
                    {"warps_m", knobs.warps_m},
                    {"warps_n", knobs.warps_n},
                    {"warps_k", knobs.warps_k}});
  kernel.constant("promotion_k", setup.promotion_k());
  kernel.size("raster_group", knobs.raster_group);
  setup.add_step(kernel, fusion, plan);
}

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
constexpr int stream_working_registers = 44;

// The elements along K that one lane holds side by side: 16 bytes of the narrower operand.
int run_k(const Gemm& gemm) {
  return 128 / std::min(dtype_bits(gemm.a.operand.dtype), dtype_bits(gemm.b.operand.dtype));
}

Unsupported inspect_mma_stream(const FusionGroup& fusion) {
  if (Unsupported reason = inspect_tensor_core_operands(fusion)) return reason;
  const Gemm gemm(fusion);
  if (gemm.is_tf32) return "it does not take f32 operands";
  if (gemm.a.transposed() || gemm.b.transposed()) return "it needs operands that are contiguous along k";
  if (gemm.k().as_constant().value_or(1) % run_k(gemm) != 0)
    return fmt::format("it needs a fixed k that is a multiple of {}", run_k(gemm));
  return std::nullopt;
}

struct MmaStreamSetup : MmaSetup {
  MmaStreamSetup(const FusionGroup& fusion, const MmaStreamKnobs& knobs)
      : MmaSetup(knobs.swap_ab != 0 ? Gemm(fusion).transposed() : Gemm(fusion), knobs, true),
        warps(knobs.warps) {}

  int shared_bytes() const { return warps * tile_m * std::max(tile_k * a.bits() / 8, 4 * (tile_n + 4)); }

  // A thread holds its accumulators, one step's rows, and two steps' weights and scales.
  int registers() const {
    const auto scales = [&](const OperandFormat& format) {
      if (format.scaling == OperandFormat::Scaling::sums) return 2;
      return format.block == 0 ? 0 : tile_k / 4 / std::min(format.block, run_k(gemm));
    };
    const int step = tile_m / 8 * scales(a) + tile_n / 8 * (tile_k * b.bits() / 128 + scales(b));
    return tile_m * tile_n / 32 * (scales_sums() ? 2 : 1) + tile_m * tile_k / 64 + 2 * step +
           stream_working_registers;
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
    return "dual GEMMs and grouped rows cannot be swapped";
  derive(knobs, knobs.tile_k, run_k(gemm) == 8 ? 64 : 128);
  const MmaStreamSetup setup(fusion, knobs);
  if (setup.tile_k % (4 * run_k(gemm)) != 0) return "with e2m1, k must be a multiple of 128";
  for (const OperandFormat* format : {&setup.a, &setup.b}) {
    if (format->scaling == OperandFormat::Scaling::sums && format->block % setup.tile_k != 0)
      return "scales that cannot be applied exactly in 16 bits need blocks that are multiples of k";
  }
  int blocks = 1;
  while (setup.has_room_for(blocks + 1, gpu)) ++blocks;
  derive(knobs, knobs.blocks_per_sm, blocks);
  if (setup.registers() > registers_per_thread(knobs.blocks_per_sm * 32 * setup.warps))
    return "two steps of the tile do not fit in registers";
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void emit(const FusionGroup& fusion, const MmaStreamKnobs& knobs, PlanBuilder& plan) {
  const MmaStreamSetup setup(fusion, knobs);
  KernelBuilder kernel("gemm/sm80/mma_stream.cuh", "MmaStream");
  kernel.shape.threads = 32 * setup.warps;
  kernel.shape.shared_bytes = setup.shared_bytes();
  kernel.resident_blocks = knobs.blocks_per_sm;
  kernel.constant("run", run_k(setup.gemm));
  setup.add_step(kernel, fusion, plan);
}

}  // namespace

constinit const Engine engines::mma_gemm =
    make_engine<MmaGemmKnobs, emit, resolve_knobs>({.name = "mma_gemm",
                                                    .capability = mma_capability,
                                                    .knobs = mma_gemm_knobs,
                                                    .inspect = inspect_tensor_core_operands,
                                                    .aligns_operands = true});

constinit const Engine engines::mma_stream =
    make_engine<MmaStreamKnobs, emit, resolve_knobs>({.name = "mma_stream",
                                                      .capability = mma_capability,
                                                      .knobs = mma_stream_knobs,
                                                      .inspect = inspect_mma_stream});

}  // namespace kiln
