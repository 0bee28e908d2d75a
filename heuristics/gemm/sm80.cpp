// The ranking rule for products on mma.sync, and for those whose weights Hopper must widen. Its constants
// follow build/sweep's times on an H100.
#include <algorithm>
#include <cmath>
#include <utility>

#include "heuristics/rule.h"
#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/widening.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr std::size_t most_offered = 3;  // of each engine

// The sizes of one matrix or group.
struct Sizes {
  Sizes(const RankingContext& context, const Gemm& gemm)
      : matrices(std::max<std::int64_t>(context.typical(gemm.frame.matrices()), 1)),
        m(context.typical(gemm.m())),
        n(context.typical(gemm.n() * gemm.b.twins())),
        k(context.typical(gemm.k())),
        sm_count(context.gpu.sm_count) {
    if (!gemm.has_form(GroupedMatmulOp::Form::packed_rows)) return;
    // Groups are uneven, and a tile should hold most of them whole.
    matrices = std::clamp<std::int64_t>(m, 1, matrices);
    m = std::min(m, ceil_div(3 * m, 2 * matrices));
  }

  Sizes transposed() const {
    Sizes other = *this;
    std::swap(other.m, other.n);
    return other;
  }

  double tiles(int rows, int columns) const {
    return static_cast<double>(matrices) * ceil_div(m, rows) * ceil_div(n, columns);
  }
  // Of the SM that has most.
  double tiles_each(int rows, int columns) const { return std::ceil(tiles(rows, columns) / sm_count); }

  std::int64_t matrices, m, n, k;
  int sm_count;
};

// The list keeps the choice unresolved: batch invariance may yet change the knobs that the others follow
// from.
void consider(const RankingContext& context, Shortlist& list, double cost, const Choice& choice) {
  if (Choice resolved = choice; context.fits(resolved)) list.emplace(cost, choice);
}

// An SM wants about twelve warps, from one block or from several.
std::optional<MmaStreamKnobs> fit_warps(const RankingContext& context, MmaStreamKnobs knobs) {
  for (; knobs.warps > 0; knobs.warps -= 4) {
    if (const auto resolved = context.fitted(knobs)) return resolved;
  }
  return std::nullopt;
}

// Every tile reads all of the few rows again.
void offer_streams(RankingContext& context, const Sizes& sizes, bool swap) {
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
  offer_cheapest(context, list, most_offered);
}

// Widening a tile's weights takes as long as multiplying them by 112 rows.
void offer_widening(RankingContext& context, const Sizes& sizes) {
  Shortlist list;
  for (const auto& [m, n] :
       {std::pair(256, 128), {192, 128}, {128, 128}, {64, 128}, {32, 128}, {128, 256}, {64, 256}, {32, 256}})
    consider(context, list, sizes.tiles_each(m, n) * n * (112 + m),
             HopperWidenKnobs{.tile_m = m, .tile_n = n});
  offer_cheapest(context, list, most_offered);
}

// Fetching a row or a column of a tile takes as long as multiplying 48 of its elements.
void offer_tiles(RankingContext& context, const Sizes& sizes) {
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
    consider(context, list, each * (m * n + 48 * (m + n)), knobs);
  }
  offer_cheapest(context, list, most_offered);
}

}  // namespace

void offer_mma_gemms(RankingContext& context) {
  if (context.mode == Mode::fallback) {
    // One middling tile, so that all sizes share a kernel.
    if (context.admits(engines::mma_gemm)) context.offer(MmaGemmKnobs{.tile_m = 64});
    return;
  }
  const Gemm gemm(context.fusion);
  const Sizes sizes(context, gemm);
  const bool swap = sizes.n < sizes.m && !gemm.b.dual && !gemm.has_grouped_rows();
  const Sizes by_few = swap ? sizes.transposed() : sizes;

  const bool streams = by_few.m <= 32 && context.admits(engines::mma_stream);
  if (streams && by_few.m <= 16) offer_streams(context, by_few, swap);
  if (context.least(gemm.k()) > 0 && context.admits(engines::hopper_widen)) {
    const Sizes by_weights =
        weights_last(gemm).b.depth.index == gemm.b.depth.index ? sizes : sizes.transposed();
    if (2 * by_weights.tiles(64, 128) >= sizes.sm_count) {
      offer_widening(context, by_weights);
    } else {
      context.refuse(engines::hopper_widen, "its tiles would leave half of the SMs idle");
    }
  }
  if (streams && by_few.m > 16) offer_streams(context, by_few, swap);
  if (context.admits(engines::mma_gemm)) offer_tiles(context, sizes);
}

}  // namespace kiln
