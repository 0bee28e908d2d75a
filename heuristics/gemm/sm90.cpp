// The rule for Hopper's GEMMs: a fixed list of tiles, ordered by a model of their time.
#include <algorithm>
#include <utility>

#include "heuristics/gemm/pieces.h"
#include "heuristics/gemm/rules.h"
#include "heuristics/gemm/sm90_costs.h"
#include "jit/codegen/occupancy.h"
#include "jit/engines/emit.h"
#include "jit/engines/gemm/hopper_mainloop.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr std::size_t most_offered = 12;

struct Tile {
  int m;
  int n;
  int k = 64;  // in 16-bit elements
  int pingpong = 0;
  int consumers = derived;
};

constexpr Tile persistent_tiles[] = {{128, 256},
                                     {256, 160},
                                     {256, 128},
                                     {192, 128},
                                     {128, 144},
                                     {128, 208},
                                     {128, 64},
                                     {64, 192},
                                     {128, 224},
                                     {128, 192},
                                     {128, 192, 64, 1},
                                     {192, 128, 64, 1},
                                     {128, 160},
                                     {128, 160, 64, 1},
                                     {128, 128},
                                     {128, 128, 64, 1},
                                     {128, 112},
                                     {128, 96},
                                     {128, 80},
                                     {64, 128},
                                     {64, 96},
                                     {64, 64},
                                     {64, 32},
                                     {64, 192, 128},
                                     {64, 128, 128},
                                     {64, 112, 128},
                                     {64, 96, 128},
                                     {64, 80, 128},
                                     {64, 64, 128},
                                     {64, 32, 128},
                                     {192, 192, 64, 0, 3},
                                     {192, 160, 64, 0, 3},
                                     {192, 96, 64, 0, 3}};

// L2 feeds the SMs more slowly than they multiply, so tiles share their loads.
constexpr std::pair<int, int> cluster_shapes[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}, {2, 4}};

using ValueOf = std::function<std::int64_t(const Expr&)>;

// Offers the cheapest at the typical sizes, and pieces if only the rows vary.
void offer_by_rows(RankingContext& context, const Gemm& gemm, std::size_t most,
                   const std::function<Shortlist(const ValueOf&)>& estimate) {
  const bool is_first = context.candidates.empty();
  offer_cheapest(context, estimate([&](const Expr& extent) { return context.typical(extent); }), most);
  const std::optional<int> rows = gemm.m().as_variable();
  const bool has_one_size = rows && (gemm.frame.matrices() * gemm.n() * gemm.k()).as_constant();
  if (!is_first || !has_one_size || gemm.grouping || !takes_pieces(context.fusion)) return;
  offer_pieces(context, *rows, [&](std::int64_t count) {
    return estimate([&](const Expr& extent) { return context.with_size(extent, *rows, count); });
  });
}

class HopperRule {
 public:
  HopperRule(RankingContext& context, const Gemm& gemm)
      : context_(context),
        gemm_(gemm),
        packing_(gemm.a.operand.element_bytes() == 1 ? 2 : 1),
        moved_(gemm.a.operand.bytes() + gemm.b.operand.bytes() * gemm.b.duals()) {
    for (const Placement& store : context.fusion.stores) moved_ = moved_ + store.operand.bytes();
    for (const Quantization& one : context.fusion.quantizations) moved_ = moved_ + one.data.bytes();
  }

  void offer() {
    offer_by_rows(context_, gemm_, most_offered, [&](const ValueOf& value_of) { return estimate(value_of); });
  }

 private:
  Shortlist estimate(const ValueOf& value_of) {
    sizes_ = {value_of(gemm_.frame.matrices()),
              value_of(gemm_.m()),
              value_of(gemm_.n() * gemm_.b.duals()),
              value_of(gemm_.k()) * gemm_.a.operand.element_bytes() / 2,
              value_of(moved_),
              epilogue_instructions(context_.fusion) / gemm_.b.duals(),
              packing_,
              gemm_.has_block_scales()};
    consider_persistent();
    consider_split();
    consider_flexible();
    return std::exchange(estimates_, {});
  }

  // Of a K that counts 16-bit elements.
  int in_elements(int k) const { return 2 * k / gemm_.a.operand.element_bytes(); }

  // Whether the operand that spans the other axis is read by one cluster only.
  bool is_read_once(std::int64_t extent, int covered) const {
    return extent <= covered && sizes_.matrices == 1;
  }

  // Resolving knobs takes far longer than an estimate, and does not depend on the sizes.
  template <class EngineKnobs>
  void consider(const EngineKnobs& knobs, double factor = 1) {
    const auto [known, is_new] =
        resolved_.try_emplace({&EngineKnobs::engine, EngineKnobs::engine.read(knobs)});
    if (is_new) known->second = context_.fitted(knobs);
    const std::optional<Choice>& choice = known->second;
    if (!choice) return;
    EngineKnobs estimated = *choice->as<EngineKnobs>();
    // TF32 costs what twice as many 16-bit elements do.
    if (gemm_.is_tf32) estimated.tile_k *= 2;
    estimates_.emplace(factor * estimate_gemm(sizes_, estimated, context_.gpu), *choice);
  }

  void consider_persistent() {
    if (std::min(sizes_.m, sizes_.n) <= 32) return;
    for (const auto& [m, n, k, pingpong, consumers] : persistent_tiles) {
      const int threads = pingpong != 0 || m % 128 != 0 ? 128 : 256;
      // Three warpgroups have registers only for the plainest epilogue, and lost to two in FP8.
      if (consumers == 3 ? most_accumulators(context_.fusion) < 192 || packing_ > 1
                         : m * n / threads > most_accumulators(context_.fusion))
        continue;
      // While one warpgroup promotes its FP8 sums, the tensor cores need the other.
      if (pingpong != 0 && packing_ > 1) continue;
      // Deep stages are for weights that stream from memory past few rows.
      if (k > 64 && (sizes_.m > 256 || sizes_.k * packing_ < 768 || sizes_.matrices > 1)) continue;
      // Clusters of four columns leave SMs idle, and stream weights more slowly.
      const bool takes_four_columns = sizes_.m > 128 && sizes_.m <= 512 && m * k > 64 * 64;
      const bool is_tiny = m * n * k <= 64 * 64 * 64 && sizes_.k <= 512;
      for (const auto& [cluster_m, cluster_n] : cluster_shapes) {
        const bool is_idle = sizes_.m <= m * (cluster_m - 1) || sizes_.n <= n * (cluster_n - 1);
        if (is_idle || (is_tiny && cluster_m * cluster_n > 1) || (cluster_n > 2 && !takes_four_columns))
          continue;
        HopperGemmKnobs knobs{.tile_m = m,
                              .tile_n = n,
                              .tile_k = in_elements(k),
                              .consumers = consumers,
                              .pingpong = pingpong,
                              .cluster_m = cluster_m,
                              .cluster_n = cluster_n,
                              .evict_first = is_read_once(sizes_.m, m * cluster_m) ? 2 : 0};
        if (consumers == 3) knobs.subtile_n = 32;
        // The smallest tiles stay within half an SM, so that the next kernel can start beside them.
        if (is_tiny) knobs.stages = 6;
        // A lone warpgroup with one tile has no main loop to defer its stores to, and lost 0.2 µs by trying.
        const std::int64_t count =
            sizes_.matrices * ceil_div(sizes_.m, m * cluster_m) * ceil_div(sizes_.n, n * cluster_n);
        if (m == 64 && count <= resident_clusters(context_.gpu, cluster_m * cluster_n))
          knobs.deferred_stores = 0;
        // The model underrates this tile, which hid bias and GELU whole on an H100, where the best one
        // without ping-pong lost 6%.
        const bool hides_epilogue = pingpong != 0 && n == 160 && cluster_m == 2 && cluster_n == 1 &&
                                    sizes_.instructions >= 8 && 2 * count >= 4 * context_.gpu.sm_count;
        consider(knobs, hides_epilogue ? 0.85 : 1);
      }
    }
  }

  // The result's shorter side takes the narrowest wgmma that holds it.
  void consider_split() {
    const bool swap = sizes_.m <= sizes_.n;
    const std::int64_t few = std::min(sizes_.m, sizes_.n);
    int widths = 0;
    for (const int n : {8, 16, 32, 48, 64, 80, 96, 128, 144, 160, 176, 192, 256}) {
      // Between 64 and 256 rows one tile may hold them all, or two tiles half each.
      const bool holds_all = n >= few && widths++ == 0,
                 holds_half = few > 64 && 2 * n >= few && 2 * n < few + 32;
      if (!holds_all && !holds_half && (n != 128 || few <= 128)) continue;
      for (const int m : {64, 128, 192}) {
        for (const int split_k : {1, 2, 3, 4, 6, 8}) {
          for (const int cluster_m : {1, 2, 4}) {
            if ((split_k > 1 && sizes_.k < (split_k > 4 ? 512 : 384) * split_k) ||
                (n < 64 && (cluster_m > 1 || m > 64)))
              continue;
            // The deepest stages fill an SM. That pays if no cluster must wait for room, and no block for
            // another.
            const bool is_alone =
                split_k == 1 && n <= 32 &&
                ceil_div(std::max(sizes_.m, sizes_.n), m) * sizes_.matrices <= context_.gpu.sm_count / 2;
            const int stage_k = is_alone ? 256 : m + n <= 192 && n <= 64 ? 128 : 64;
            consider(HopperSplitKnobs{.tile_m = m,
                                      .tile_n = n,
                                      .tile_k = in_elements(stage_k),
                                      .swap_ab = swap ? 1 : 0,
                                      .split_k = split_k,
                                      .cluster_m = cluster_m,
                                      .evict_first = is_read_once(few, n) ? 1 : 0});
          }
        }
      }
    }
  }

  // Tiles that share the rows evenly can fill a few waves exactly, where whole tiles leave a part idle.
  void consider_flexible() {
    constexpr int flex = 24, most_waves = 4;
    if (sizes_.m <= 96 || sizes_.m > sizes_.n || packing_ > 1) return;
    for (const auto& [cluster_m, cluster_n] : std::span(cluster_shapes).first(3)) {
      for (int n = 96; n <= 256; n += 32) {
        const std::int64_t across = ceil_div(sizes_.m, n * cluster_n) * cluster_n;
        if (ceil_div(sizes_.m, across * 8) * 8 < n - flex) continue;
        for (const int m : {64, 128, 192, 256}) {
          const std::int64_t tiles = sizes_.matrices * ceil_div(sizes_.n, m * cluster_m) * cluster_m * across;
          for (const int split_k : {1, 2, 3, 4}) {
            if (tiles * split_k > most_waves * context_.gpu.sm_count ||
                (split_k > 1 && sizes_.k < 384 * split_k))
              continue;
            consider(HopperSplitKnobs{.tile_m = m,
                                      .tile_n = n,
                                      .split_k = split_k,
                                      .cluster_m = cluster_m,
                                      .cluster_n = cluster_n,
                                      .evict_first = is_read_once(sizes_.m, n) ? 1 : 0,
                                      .flex = flex});
          }
        }
      }
    }
  }

  RankingContext& context_;
  const Gemm& gemm_;
  int packing_;  // elements in 16 bits
  Expr moved_;   // bytes
  std::map<std::pair<const Engine*, KnobValues>, std::optional<Choice>> resolved_;
  GemmSizes sizes_{};
  Shortlist estimates_;
};

}  // namespace

void offer_hopper_dense(RankingContext& context, const Gemm& gemm) { HopperRule(context, gemm).offer(); }

// The host knows only the average size of a group.
void offer_hopper_grouped(RankingContext& context, const Gemm& gemm) {
  const std::int64_t rows = context.typical(gemm.has_form(GroupedMatmulOp::Form::packed_rows)
                                                ? ceil_div(gemm.m(), gemm.grouping->count)
                                                : gemm.m());
  const int stage_k = least_tile_k(context.fusion);
  const auto offer = [&](int m, int n, int k, int cluster_m, int cluster_n) {
    context.offer(HopperGemmKnobs{.tile_m = m,
                                  .tile_n = n,
                                  .tile_k = k,
                                  .cluster_m = cluster_m,
                                  .cluster_n = cluster_n,
                                  .evict_first = rows <= m / 2 ? 2 : 0});
  };
  if (rows <= 32) offer(64, 128, 2 * stage_k, 1, 1);
  // The wider side's loads are worth sharing, wherever a group has rows for both blocks.
  if (rows > 128) offer(128, 256, stage_k, 2, 1);
  offer(128, 256, stage_k, 1, 2);
  offer(128, 256, stage_k, 2, 1);
  offer(128, 128, stage_k, 1, 2);
}

// Widening a tile's weights takes as long as multiplying them by 112 rows. A lone warpgroup has nothing to
// hide that under, and reads so many rows for its few columns that two blocks must share them.
void offer_hopper_widen(RankingContext& context, const Gemm& gemm, GemmShape sizes) {
  constexpr std::pair<int, int> tiles[] = {{256, 128}, {192, 128}, {128, 128}, {96, 128},
                                           {64, 128},  {32, 128},  {128, 256}, {64, 256},
                                           {32, 256},  {128, 64},  {96, 64},   {64, 64}};
  const bool has_own_rows = weights_last(gemm).b.k.index == gemm.b.k.index;
  if (!has_own_rows) sizes = sizes.transposed();
  if (2 * sizes.tiles(64, 128) < sizes.sm_count) {
    context.refuse(engines::hopper_widen, "its tiles would leave half of the SMs idle");
    return;
  }
  std::vector<HopperWidenKnobs> fitting;
  for (const auto& [m, n] : tiles) {
    if (const auto knobs =
            context.fitted(HopperWidenKnobs{.tile_m = m, .tile_n = n, .cluster_n = n == 64 ? 2 : 1}))
      fitting.push_back(*knobs);
  }
  offer_by_rows(context, gemm, offered_per_engine, [&](const ValueOf& value_of) {
    if (!gemm.grouping) (has_own_rows ? sizes.m : sizes.n) = value_of(gemm.m());
    Shortlist list;
    for (const HopperWidenKnobs& knobs : fitting) {
      const double each = sizes.tiles_each(knobs.tile_m, knobs.tile_n);
      list.emplace(each * std::max(knobs.tile_n, 88) * (112 + knobs.tile_m), knobs);
    }
    return list;
  });
}

}  // namespace kiln
