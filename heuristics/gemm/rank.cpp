// Orders the GEMM engines: wgmma where the GPU and the operands allow it, then mma.sync, then SIMT.
#include "heuristics/gemm/rules.h"
#include "jit/engines/gemm/unfused.h"

namespace kiln {
namespace {

void offer_mma_gemms(RankingContext& context) {
  if (context.mode == Mode::fallback) {
    // One middling tile, so that all sizes share a kernel.
    if (context.admits(engines::mma_gemm)) context.offer(MmaGemmKnobs{.tile_m = 64});
    return;
  }
  const Gemm gemm(context.fusion);
  const GemmShape sizes(context, gemm);
  const bool swap = sizes.n < sizes.m && !gemm.b.dual && !gemm.has_grouped_rows();
  const GemmShape by_few = swap ? sizes.transposed() : sizes;

  const bool streams = by_few.m <= 32 && context.admits(engines::mma_stream);
  if (streams && by_few.m <= 16) offer_mma_stream(context, by_few, swap);
  if (context.least(gemm.k()) > 0 && context.admits(engines::hopper_widen))
    offer_hopper_widen(context, gemm, sizes);
  if (streams && by_few.m > 16) offer_mma_stream(context, by_few, swap);
  if (context.admits(engines::mma_gemm)) offer_mma_gemm(context, sizes);
}

void offer_general_gemm(RankingContext& context, const Gemm& gemm) {
  const std::int64_t m = context.typical(gemm.m());
  const std::int64_t n = context.typical(gemm.n() * gemm.b.duals());
  const std::int64_t matrices = std::max<std::int64_t>(context.typical(gemm.frame.matrices()), 1);
  const auto tiles_of = [&](int rows, int columns) {
    return std::max<std::int64_t>(matrices * ceil_div(m, rows) * ceil_div(n, columns), 1);
  };
  const int sm_count = context.gpu.sm_count;
  const bool is_tuned = context.mode != Mode::fallback;
  const bool can_be_large = is_tuned && std::min(m, n) > 64 && most_accumulators(context.fusion) > 128;
  if (is_tuned && context.candidates.empty()) {
    // Where nothing faster serves, parts of K fill the SMs that few tiles would leave idle.
    const std::int64_t most_parts = std::min<std::int64_t>(context.typical(gemm.k()) / 192, 64);
    const std::int64_t of_large = sm_count / tiles_of(128, 128), of_small = 2 * sm_count / tiles_of(64, 64);
    if (can_be_large && of_large >= 2 && of_large <= most_parts)
      context.offer(GeneralGemmKnobs{.tile = 128, .split_k = static_cast<int>(of_large)});
    if (std::min(of_small, most_parts) >= 4)
      context.offer(GeneralGemmKnobs{.split_k = static_cast<int>(std::min(of_small, most_parts))});
    const bool fills_waves =
        2 * ceil_div(tiles_of(128, 256), sm_count) <= ceil_div(tiles_of(128, 128), sm_count);
    if (can_be_large && fills_waves && most_accumulators(context.fusion) >= 192 && !gemm.has_block_scales())
      context.offer(GeneralGemmKnobs{.tile = 128, .tile_n = 256});
  }
  context.offer(GeneralGemmKnobs{.tile = can_be_large && tiles_of(128, 128) >= sm_count ? 128 : derived});
}

}  // namespace

int most_accumulators(const FusionGroup& fusion) {
  if (fusion.quantizations.size() > 1 && !fusion.stores.empty()) return 64;
  if (fusion.stores.size() != 1 || !fusion.reductions.empty() || !fusion.quantizations.empty() ||
      fusion.dual != nullptr)
    return 128;
  const Operand& result = fusion.stores[0].operand;
  if (result.align < 16 || result.element_bytes() == 1) return 128;
  if (fusion.epilogue.empty()) return 192;
  const bool loads_little = fusion.loads.empty() || (fusion.loads.size() == 1 &&
                                                     long_axes(fusion.loads[0].operand.shape).size() <= 1);
  return loads_little && fusion.epilogue.size() <= 2 ? 160 : 128;
}

void rank_gemm(RankingContext& context) {
  const Gemm gemm(context.fusion);
  // For a short K or a small result, the copies' launches would take longer than the general kernel does.
  const bool is_small =
      context.typical(gemm.k()) < 512 || std::max(context.typical(gemm.m()), context.typical(gemm.n())) < 256;
  if (needs_aligned_copies(context.fusion) && (is_small || context.mode == Mode::fallback)) {
    context.refuse(context.gpu.has(Feature::wgmma) ? engines::hopper_gemm : engines::mma_gemm,
                   gemm.misaligned().value());
    return offer_general_gemm(context, gemm);
  }
  const auto takes = [&](const Engine& engine) {
    if (!context.admits(engine)) return false;
    const bool is_fallback = context.mode == Mode::fallback;
    if (!is_fallback && context.least(gemm.k()) > 0) return true;
    context.refuse(engine, is_fallback ? "the mode is fallback" : "k is 0");
    return false;
  };
  // Both are asked, so that both give their reason. They take the same GEMMs, except those with groups.
  const bool persistent = takes(engines::hopper_gemm);
  if (takes(engines::hopper_split)) {
    offer_hopper_dense(context, gemm);
  } else if (persistent) {
    offer_hopper_grouped(context, gemm);
  }
  if (context.candidates.empty()) offer_mma_gemms(context);
  offer_blackwell_gemms(context, gemm);
  if (context.admits(engines::general_gemm)) offer_general_gemm(context, gemm);
}

}  // namespace kiln
