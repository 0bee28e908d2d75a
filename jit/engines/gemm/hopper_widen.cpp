// The engine of gemm/sm90/hopper_widen.cuh: wgmma on weights that are widened in registers.
#include <algorithm>
#include <numeric>
#include <utility>

#include "jit/codegen/epilogue.h"
#include "jit/codegen/occupancy.h"
#include "jit/codegen/wgmma.h"
#include "jit/engines/elementwise/pointwise.h"
#include "jit/engines/gemm/gemm.h"
#include "jit/engines/gemm/knobs.h"

namespace kiln {
namespace {

constexpr Capability hopper_widen_capability{
    .kind = FusionKind::matmul,
    .architectures = {Arch::sm90a},
    .input_dtypes = tensor_core_dtypes,
    .output_dtypes = scalar_dtypes,
};

constexpr Knob hopper_widen_knobs[] = {
    knob(&HopperWidenKnobs::tile_m, "m", {8, 256, 8}, keeps_bits),
    knob(&HopperWidenKnobs::tile_n, "n", {64, 256, 64}, keeps_bits),
    knob(&HopperWidenKnobs::tile_k, "k", {64, 128, 64}, changes_bits),
    knob(&HopperWidenKnobs::stages, "stages", {2, 8}, keeps_bits),
    knob(&HopperWidenKnobs::consumers, "groups", {1, 2}, keeps_bits),
    knob(&HopperWidenKnobs::raster_group, "band", {1, 64}, keeps_bits),
    knob(&HopperWidenKnobs::pdl, "dependent", {0, 1}, keeps_bits),
    knob(&HopperWidenKnobs::cluster_n, "cluster_n", {1, 4}, keeps_bits),
};

// Beyond its accumulators, a thread needs this many registers for each slab of weights, and this many more.
constexpr int slab_registers = 32;
constexpr int widening_registers = 32;
constexpr int tensor_registers = 4;  // for each that the epilogue reads or writes

constexpr int promoted_k = 128;

Unsupported inspect_hopper_widen(const FusionGroup& fusion) {
  if (Unsupported reason = inspect_tensor_core_operands(fusion)) return reason;
  const Gemm gemm = weights_last(Gemm(fusion));
  if (!is_narrow(gemm.b)) return "neither operand has 8 or 4 bits";
  if (gemm.b.k.index != -2 && (fusion.dual != nullptr || gemm.grouping))
    return "of dual or grouped GEMMs, it widens only the second operand";
  if (gemm.a.transposed() || gemm.b.transposed()) return "it needs operands that are contiguous along k";
  if (Unsupported reason = gemm.beyond_tma()) return reason;
  if (OperandFormat(gemm.a, widened_dtype(gemm)).scaling == OperandFormat::Scaling::sums)
    return "the rows need scales that can be applied exactly in 16 bits";
  const OperandFormat weights(gemm.b, widened_dtype(gemm));
  if (weights.scaling == OperandFormat::Scaling::sums && weights.block < promoted_k)
    return "the weights need scales that can be applied exactly in 16 bits, or blocks of at least 128 along "
           "k";
  return std::nullopt;
}

struct HopperWidenSetup {
  HopperWidenSetup(const FusionGroup& fusion, const HopperWidenKnobs& knobs)
      : gemm(weights_last(Gemm(fusion))),
        weights(gemm.b, widened_dtype(gemm)),
        tile_m(knobs.tile_m),
        tile_n(knobs.tile_n),
        tile_k(knobs.tile_k),
        stages(knobs.stages),
        consumers(knobs.consumers),
        tensors(static_cast<int>(fusion.loads.size() + fusion.stores.size() + fusion.reductions.size())) {}

  // The rows of one copy. Small boxes follow an edge closely, but 20 for each stage of the largest tile cost
  // an H100 a quarter more time.
  int a_box() const { return std::gcd(tile_m, tile_m > 128 ? 64 : tile_m > 64 ? 32 : 16); }
  int b_box() const { return std::max(a_box(), 32); }
  int slabs() const { return tile_n / (64 * consumers); }
  int weight_bytes() const { return tile_k * weights.bits() / 8; }
  int stage_bytes() const { return 2 * tile_m * tile_k + tile_n * weight_bytes(); }
  int shared_bytes() const { return stages * stage_bytes() + 1024; }
  bool promotes() const { return weights.scaling == OperandFormat::Scaling::sums; }
  int registers() const {
    return slabs() * ((promotes() ? tile_m : tile_m / 2) + slab_registers) + widening_registers +
           tensor_registers * tensors;
  }
  bool has_registers_for(int blocks) const {
    return registers() <= registers_per_thread(blocks * (128 * consumers + 32));
  }
  // The producer is one warp, unless a whole warpgroup must give up its registers to the others.
  bool uses_setmaxnreg() const { return consumers == 2 && !has_registers_for(1); }

  Gemm gemm;
  OperandFormat weights;
  int tile_m, tile_n, tile_k, stages, consumers, tensors;
};

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, HopperWidenKnobs& knobs) {
  const bool promotes = HopperWidenSetup(fusion, knobs).promotes();
  derive(knobs, knobs.tile_k, knobs.tile_m > 128 && !promotes ? 64 : promoted_k);
  derive(knobs, knobs.consumers, knobs.tile_n / (fusion.dual != nullptr ? 128 : 64));
  HopperWidenSetup setup(fusion, knobs);
  if (setup.tile_n % (64 * setup.consumers) != 0 || setup.slabs() > 2)
    return "each warpgroup takes 64 or 128 of n";
  if (fusion.dual != nullptr && setup.slabs() != 2) return "for a dual GEMM, each warpgroup takes 128 of n";
  if (setup.slabs() * setup.tile_m > 256) return "a thread holds at most 128 accumulators";
  if (promotes && setup.registers() > 240) return "the partial accumulators do not fit beside the others";
  derive(knobs, knobs.stages,
         stages_that_fit(gpu, setup.stage_bytes(), setup.has_registers_for(2) && knobs.cluster_n == 1));
  setup.stages = knobs.stages;
  return shared_memory_misfit(setup.shared_bytes(), gpu);
}

void declare_weights(KernelBuilder& kernel, const HopperWidenSetup& setup, std::string_view type,
                     const std::string& name, const Operand& operand) {
  const GemmOperand& factor = setup.gemm.b;
  const Frame frame{setup.gemm.frame.batch, factor.outer, factor.k};
  Frame in_bytes = frame;
  in_bytes.column.extent = ceil_div(frame.column.extent, 8 / setup.weights.bits());
  kernel.tensor_map(name, operand.location,
                    map_recipe(stored_bytes(operand), in_bytes, setup.b_box(), setup.weight_bytes()));
  kernel.member(fmt::format("struct {} {{\n  static constexpr int batched = {:#b};\n{}}};", type,
                            batch_mask(operand, frame.batch),
                            setup.weights.render(kernel, name, operand, frame, "params.columns")));
}

void emit(const FusionGroup& fusion, const HopperWidenKnobs& knobs, PlanBuilder& plan) {
  const HopperWidenSetup setup(fusion, knobs);
  const Gemm& gemm = setup.gemm;
  const DType element = setup.weights.element;
  // wgmma reads A from shared memory, so a narrow A is widened by a launch before.
  const Operand a =
      is_narrow(gemm.a) ? add_conversion_step(plan, fusion, gemm.a.operand, element) : gemm.a.operand;

  KernelBuilder kernel("gemm/sm90/hopper_widen.cuh", "HopperWiden");
  const int cluster = knobs.cluster_n;
  if (setup.shared_bytes() <= shared_bytes_per_block(plan.gpu, 2) && setup.has_registers_for(2) &&
      cluster == 1)
    kernel.resident_blocks = 2;
  const Expr tiles = gemm.tiles(setup.tile_m, setup.tile_n / gemm.b.duals() * cluster) * cluster;
  kernel.shape = {.grid = {cluster == 1 ? plan.blocks_for(tiles, kernel.resident_blocks)
                                        : min(tiles, resident_clusters(plan.gpu, cluster) * cluster),
                           1, 1},
                  .threads = 128 * setup.consumers + (setup.uses_setmaxnreg() ? 128 : 32),
                  .cluster = cluster,
                  .shared_bytes = setup.shared_bytes(),
                  .dependent = knobs.pdl != 0};
  declare_wgmma(kernel, element, setup.tile_m);
  kernel.constants({{"tile_m", setup.tile_m},
                    {"tile_n", setup.tile_n},
                    {"tile_k", setup.tile_k},
                    {"stages", setup.stages},
                    {"consumers", setup.consumers},
                    {"cluster", cluster},
                    {"a_box", setup.a_box()},
                    {"b_box", setup.b_box()},
                    {"a_batched", batch_mask(a, gemm.frame.batch)}});
  kernel.flag("setmaxnreg", setup.uses_setmaxnreg());
  kernel.size("k", gemm.k());
  kernel.size("raster_group", knobs.raster_group);
  kernel.tensor_map("a", a.location,
                    map_recipe(a, {gemm.frame.batch, gemm.a.outer, gemm.a.k}, setup.a_box(), 64));
  render_epilogue(kernel, fusion, gemm.frame);
  declare_weights(kernel, setup, "B", "b", gemm.b.operand);
  if (gemm.b.dual) {
    declare_weights(kernel, setup, "Dual", "dual", *gemm.b.dual);
  } else {
    kernel.type("Dual", "B");
  }
  plan.limit("the GEMM's k", gemm.k(), 1, most_k);
  plan.limit("the number of tiles", tiles);
  add_step_with_reductions(plan, kernel, fusion, {kernel.shape.grid[0] * (4 * setup.consumers)});
}

}  // namespace

constinit const Engine engines::hopper_widen =
    make_engine<HopperWidenKnobs, emit, resolve_knobs>({.name = "hopper_widen",
                                                        .capability = hopper_widen_capability,
                                                        .knobs = hopper_widen_knobs,
                                                        .inspect = inspect_hopper_widen});

}  // namespace kiln
