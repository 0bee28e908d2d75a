// The GEMMs that the tuner tries on Blackwell. Nothing here was measured: it only keeps the list short.
#include "heuristics/gemm/rules.h"

namespace kiln {
namespace {

// As on mma.sync, fetching a row or a column of a tile is taken to cost as much as 48 of its elements.
double cost_of(const GemmShape& sizes, int rows, int columns, int blocks) {
  return std::ceil(sizes.tiles(rows * blocks, columns) * blocks / sizes.sm_count) *
         (rows * columns + 48.0 * (rows + static_cast<double>(columns) / blocks));
}

}  // namespace

void offer_blackwell_gemms(RankingContext& context, const Gemm& gemm) {
  if (context.mode == Mode::fallback || context.least(gemm.k()) == 0) return;
  const GemmShape sizes(context, gemm);
  const int widest = 2 * std::min(most_accumulators(context.fusion), 128);
  Shortlist list;
  if (context.gpu.has(Feature::tcgen05) && context.admits(engines::sm100_gemm)) {
    for (int n = widest; n >= 32; n /= 2) {
      for (const int blocks : {1, 2})
        shortlist(context, list, cost_of(sizes, 128, n, blocks),
                  Sm100GemmKnobs{.tile_n = n, .blocks = blocks});
    }
  }
  if (context.gpu.has(Feature::block_scaled_mma) && context.admits(engines::sm120_gemm)) {
    for (const auto& [m, n] : {std::pair(128, 128), {128, 64}, {64, 128}, {64, 64}, {64, 32}}) {
      // Without buffers for its stores, a tile may have room for one more stage.
      for (const int buffers : {derived, 0}) {
        shortlist(
            context, list, cost_of(sizes, m, n, 1),
            Sm120GemmKnobs{.tile_m = m, .tile_n = n, .pingpong = m == 64 ? 1 : 0, .store_buffers = buffers});
      }
    }
  }
  offer_cheapest(context, list, offered_per_engine + 1);
}

}  // namespace kiln
