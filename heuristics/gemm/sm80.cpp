// The rule and the costs of the GEMMs on mma.sync. Its constants
// follow build/sweep's times on an H100.
#include <algorithm>
#include <cmath>
#include <utility>

#include "heuristics/gemm/rules.h"

namespace kiln {
namespace {

// An SM wants about twelve warps, from one block or from several.
std::optional<MmaStreamKnobs> fit_warps(const RankingContext& context, MmaStreamKnobs knobs) {
  for (; knobs.warps > 0; knobs.warps -= 4) {
    if (const auto resolved = context.fitted(knobs)) return resolved;
  }
  return std::nullopt;
}

}  // namespace

// Every tile reads all of the few rows again.
void offer_mma_stream(RankingContext& context, const GemmShape& sizes, bool swap) {
  const int m = sizes.m <= 8 ? 8 : sizes.m <= 16 ? 16 : 32;
  Shortlist list;
  for (const int n : {48, 32, 16}) {
    const double each = sizes.tiles_each(m, n);
    const int warps = each > 1 || sizes.k <= 512 ? 4 : sizes.k <= 1024 ? 8 : 12;
    const auto knobs =
        fit_warps(context, {.tile_m = m, .tile_n = n, .warps = warps, .swap_ab = swap ? 1 : 0});
    if (!knobs) continue;
    // A block that is left alone on its SM runs little faster.
    const double together = std::clamp<double>(each, 1, knobs->blocks_per_sm);
    list.emplace(std::ceil(each / together) * together * (n + m), *knobs);
  }
  offer_cheapest(context, list, offered_per_engine);
}

// Fetching a row or a column of a tile takes as long as multiplying 48 of its elements.
void offer_mma_gemm(RankingContext& context, const GemmShape& sizes) {
  constexpr int two_blocks_bytes = 192 << 10;
  Shortlist list;
  for (const auto& [m, n] : {std::pair(128, 256),
                             {128, 128},
                             {64, 128},
                             {128, 64},
                             {128, 48},
                             {64, 64},
                             {64, 48},
                             {32, 128},
                             {32, 64},
                             {32, 48},
                             {32, 32},
                             {16, 64},
                             {16, 32},
                             {64, 16}}) {
    const double each = sizes.tiles_each(m, n);
    MmaGemmKnobs knobs{.tile_m = m, .tile_n = n};
    // Four warps are too few for a whole SM.
    if (m * n == 128 * 128 && (each <= 1 || context.gpu.block_shared_bytes < two_blocks_bytes))
      knobs.warps_n = 4;
    shortlist(context, list, each * (m * n + 48 * (m + n)), knobs);
  }
  offer_cheapest(context, list, offered_per_engine);
}

}  // namespace kiln
