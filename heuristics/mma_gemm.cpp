// The ranking rule for products on mma.sync, and for those whose weights Hopper must widen. Its constants
// follow build/sweep's times on an H100.
#include <algorithm>
#include <cmath>
#include <utility>

#include "heuristics/family.h"
#include "jit/engines/gemm/widening.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr std::size_t most_offered = 3;  // of each engine

// The sizes of one matrix or group.
struct Sizes {
  Sizes(const Contest& contest, const Product& product)
      : matrices(std::max<std::int64_t>(contest.typical(product.frame.matrices()), 1)),
        m(contest.typical(product.m())),
        n(contest.typical(product.n() * product.b.twins())),
        k(contest.typical(product.k())),
        sm_count(contest.gpu.sm_count) {
    if (!product.has_form(GroupedMatmulOp::Form::packed_rows)) return;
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

// The list keeps the choice unsettled: batch invariance may yet change the knobs that the others follow from.
void consider(const Contest& contest, Shortlist& list, double cost, const Choice& choice) {
  if (Choice settled = choice; contest.fits(settled)) list.emplace(cost, choice);
}

// An SM wants about twelve warps, from one block or from several.
bool fit_warps(const Contest& contest, int most, Choice& choice) {
  for (int warps = most; warps > 0; warps -= 4) {
    Choice settled = choice;
    settled.knobs.set("warps", warps);
    if (!contest.fits(settled)) continue;
    choice = settled;
    return true;
  }
  return false;
}

// Every tile reads all of the few rows again.
void offer_streams(Contest& contest, const Sizes& sizes, bool swap) {
  const int m = sizes.m <= 8 ? 8 : sizes.m <= 16 ? 16 : 32;
  Shortlist list;
  for (const int n : {48, 32, 16}) {
    const double each = sizes.tiles_each(m, n);
    Choice choice(engines::mma_stream, {{"m", m}, {"n", n}, {"swap", swap ? 1 : 0}});
    if (!fit_warps(contest, each > 1 || sizes.k <= 512 ? 4 : sizes.k <= 1024 ? 8 : 12, choice)) continue;
    // A block that is left alone on its SM runs little faster.
    const double together = std::clamp<double>(each, 1, choice.knobs["resident"]);
    list.emplace(std::ceil(each / together) * together * (n + m), choice);
  }
  offer_cheapest(contest, list, most_offered);
}

// Widening a tile's weights takes as long as multiplying them by 112 rows.
void offer_widening(Contest& contest, const Sizes& sizes) {
  Shortlist list;
  for (const auto& [m, n] :
       {std::pair(256, 128), {192, 128}, {128, 128}, {64, 128}, {32, 128}, {128, 256}, {64, 256}, {32, 256}})
    consider(contest, list, sizes.tiles_each(m, n) * n * (112 + m),
             Choice(engines::hopper_widen, {{"m", m}, {"n", n}}));
  offer_cheapest(contest, list, most_offered);
}

// Fetching a row or a column of a tile takes as long as multiplying 48 of its elements.
void offer_tiles(Contest& contest, const Sizes& sizes) {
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
    Choice choice(engines::mma_gemm, {{"m", m}, {"n", n}});
    // Four warps are too few for a whole SM.
    if (m * n == 128 * 128 && (each <= 1 || contest.gpu.block_shared_bytes < two_blocks_bytes))
      choice.knobs.set("warps_n", 4);
    consider(contest, list, each * (m * n + 48 * (m + n)), choice);
  }
  offer_cheapest(contest, list, most_offered);
}

}  // namespace

void offer_mma_products(Contest& contest) {
  if (contest.mode == Mode::fallback) {
    // One middling tile, so that all sizes share a kernel.
    if (contest.admits(engines::mma_gemm)) contest.offer(Choice(engines::mma_gemm, {{"m", 64}}));
    return;
  }
  const Product product(contest.group);
  const Sizes sizes(contest, product);
  const bool swap = sizes.n < sizes.m && !product.b.twin && !product.has_grouped_rows();
  const Sizes by_few = swap ? sizes.transposed() : sizes;

  const bool streams = by_few.m <= 32 && contest.admits(engines::mma_stream);
  if (streams && by_few.m <= 16) offer_streams(contest, by_few, swap);
  if (contest.least(product.k()) > 0 && contest.admits(engines::hopper_widen)) {
    const Sizes by_weights =
        weights_last(product).b.depth.index == product.b.depth.index ? sizes : sizes.transposed();
    if (2 * by_weights.tiles(64, 128) >= sizes.sm_count) {
      offer_widening(contest, by_weights);
    } else {
      contest.refuse(engines::hopper_widen, "its tiles would leave half of the SMs idle");
    }
  }
  if (streams && by_few.m > 16) offer_streams(contest, by_few, swap);
  if (contest.admits(engines::mma_gemm)) offer_tiles(contest, sizes);
}

}  // namespace kiln
