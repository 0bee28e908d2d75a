// The ranking rule for matrix products: a fixed list of tiles, ordered by a model of their time.
#include <algorithm>

#include "heuristics/gemm/sm90_costs.h"
#include "heuristics/rule.h"
#include "jit/codegen/occupancy.h"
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
};

constexpr Tile persistent_tiles[] = {
    {128, 256},     {256, 128},        {128, 224},    {128, 192},        {128, 192, 64, 1}, {192, 128, 64, 1},
    {128, 160},     {128, 160, 64, 1}, {128, 128},    {128, 128, 64, 1}, {128, 112},        {128, 96},
    {128, 80},      {64, 128},         {64, 96},      {64, 64},          {64, 32},          {64, 192, 128},
    {64, 128, 128}, {64, 112, 128},    {64, 96, 128}, {64, 80, 128},     {64, 64, 128},     {64, 32, 128}};

// L2 feeds the SMs more slowly than they multiply, so tiles share their loads.
constexpr std::pair<int, int> clusters[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}, {2, 4}};

class GemmRule {
 public:
  GemmRule(RankingContext& context, const Gemm& gemm)
      : context_(context), packing_(gemm.a.operand.element_bytes() == 1 ? 2 : 1) {
    Expr moved = gemm.a.operand.bytes() + gemm.b.operand.bytes() * gemm.b.twins();
    for (const Placement& store : context.fusion.stores) moved = moved + store.operand.bytes();
    for (const Quantization& one : context.fusion.quantizations) moved = moved + one.data.bytes();
    sizes_ = {context.typical(gemm.frame.matrices()),
              context.typical(gemm.m()),
              context.typical(gemm.n() * gemm.b.twins()),
              context.typical(gemm.k()) / packing_,
              context.typical(moved),
              epilogue_instructions(context.fusion) / gemm.b.twins(),
              packing_,
              gemm.has_block_scales()};
  }

  void offer_hopper() {
    // The model underrates ping-pong, which hid bias and GELU whole on an H100, where the best tile without
    // it lost 6%.
    const std::int64_t tiles = ceil_div(sizes_.m, 128) * ceil_div(sizes_.n, 160);
    if (packing_ == 1 && sizes_.instructions >= 8 && most_accumulators() >= 160 && sizes_.m > 128 &&
        tiles >= 4 * context_.gpu.sm_count) {
      context_.offer(HopperGemmKnobs{.tile_m = 128, .tile_n = 160, .pingpong = 1, .cluster_m = 2});
    }
    consider_persistent();
    consider_split();
    offer_cheapest(context_, estimates_, most_offered);
  }

  void offer_general() {
    const bool fills_gpu = ceil_div(sizes_.m, 128) * ceil_div(sizes_.n, 128) >=
                           ceil_div(context_.gpu.sm_count, std::max<std::int64_t>(sizes_.matrices, 1));
    const bool is_large = fills_gpu && std::min(sizes_.m, sizes_.n) > 64 && most_accumulators() > 128 &&
                          context_.mode != Mode::fallback;
    context_.offer(GeneralGemmKnobs{.tile = is_large ? 128 : derived});
  }

 private:
  // How many accumulators a thread can hold beside this epilogue without spilling.
  int most_accumulators() const {
    const FusionGroup& fusion = context_.fusion;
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

  // Whether the operand that spans the other axis is read by one cluster only.
  bool is_read_once(std::int64_t extent, int covered) const {
    return extent <= covered && sizes_.matrices == 1;
  }

  void consider(const auto& knobs) {
    if (const auto resolved = context_.fitted(knobs))
      estimates_.emplace(estimate_gemm(sizes_, *resolved, context_.gpu), *resolved);
  }

  void consider_persistent() {
    if (std::min(sizes_.m, sizes_.n) <= 32) return;
    for (const auto& [m, n, k, pingpong] : persistent_tiles) {
      // While one warpgroup promotes its FP8 sums, the tensor cores need the other.
      if (m * n / (pingpong != 0 ? 128 : 256) > most_accumulators() || (pingpong != 0 && packing_ > 1))
        continue;
      // Deep stages are for weights that stream from memory past few rows.
      if (k > 64 && (sizes_.m > 256 || sizes_.k * packing_ < 768 || sizes_.matrices > 1)) continue;
      // Clusters of four columns leave SMs idle, and stream weights more slowly.
      const bool takes_four_columns = sizes_.m > 128 && sizes_.m <= 512 && m * k > 64 * 64;
      const bool is_tiny = m * n * k <= 64 * 64 * 64 && sizes_.k <= 512;
      for (const auto& [cluster_m, cluster_n] : clusters) {
        const bool is_idle = sizes_.m <= m * (cluster_m - 1) || sizes_.n <= n * (cluster_n - 1);
        if (is_idle || (is_tiny && cluster_m * cluster_n > 1) || (cluster_n > 2 && !takes_four_columns))
          continue;
        HopperGemmKnobs knobs{.tile_m = m,
                              .tile_n = n,
                              .tile_k = k * packing_,
                              .pingpong = pingpong,
                              .cluster_m = cluster_m,
                              .cluster_n = cluster_n,
                              .evict_first = is_read_once(sizes_.m, m * cluster_m) ? 2 : 0};
        // The smallest tiles stay within half an SM, so that the next kernel can start beside them.
        if (is_tiny) knobs.stages = 6;
        // A lone warpgroup with one tile has nothing to hold its results for, and lost 0.2 µs by it.
        const std::int64_t count =
            sizes_.matrices * ceil_div(sizes_.m, m * cluster_m) * ceil_div(sizes_.n, n * cluster_n);
        if (m == 64 && count <= resident_clusters(context_.gpu, cluster_m * cluster_n))
          knobs.deferred_stores = 0;
        consider(knobs);
      }
    }
  }

  // The result's shorter side takes the narrowest wgmma that holds it.
  void consider_split() {
    const bool swap = sizes_.m <= sizes_.n;
    const std::int64_t few = std::min(sizes_.m, sizes_.n);
    const std::size_t before = estimates_.size();
    for (const int n : {8, 16, 32, 64, 128}) {
      if ((n < few && n < 128) || estimates_.size() > before) continue;
      for (const int m : {64, 128, 192}) {
        for (const int split : {1, 2, 3, 4, 6, 8}) {
          for (const int cluster_m : {1, 2, 4}) {
            if ((split > 1 && sizes_.k < (split > 4 ? 512 : 384) * split) ||
                (n < 64 && (cluster_m > 1 || m > 64)))
              continue;
            // The deepest stages fill an SM. That pays if no cluster must wait for room, and no block for
            // another.
            const bool is_alone =
                split == 1 && n <= 32 &&
                ceil_div(std::max(sizes_.m, sizes_.n), m) * sizes_.matrices <= context_.gpu.sm_count / 2;
            const int depth = is_alone ? 256 : m + n <= 192 && n <= 64 ? 128 : 64;
            consider(HopperSplitKnobs{.tile_m = m,
                                      .tile_n = n,
                                      .tile_k = depth * packing_,
                                      .swap_ab = swap ? 1 : 0,
                                      .split_k = split,
                                      .cluster_m = cluster_m,
                                      .evict_first = is_read_once(few, n) ? 1 : 0});
          }
        }
      }
    }
  }

  RankingContext& context_;
  int packing_;  // elements in 16 bits
  GemmSizes sizes_{};
  Shortlist estimates_;
};

// The host knows only the average size of a group.
void offer_grouped(RankingContext& context, const Gemm& gemm) {
  const std::int64_t rows = context.typical(gemm.has_form(GroupedMatmulOp::Form::packed_rows)
                                                ? ceil_div(gemm.m(), gemm.grouping->count)
                                                : gemm.m());
  const int depth = least_stage_depth(context.fusion);
  const auto offer = [&](int m, int n, int k, int cluster_m, int cluster_n) {
    context.offer(HopperGemmKnobs{.tile_m = m,
                                  .tile_n = n,
                                  .tile_k = k,
                                  .cluster_m = cluster_m,
                                  .cluster_n = cluster_n,
                                  .evict_first = rows <= m / 2 ? 2 : 0});
  };
  if (rows <= 32) offer(64, 128, 2 * depth, 1, 1);
  // The wider side's loads are worth sharing, wherever a group has rows for both blocks.
  if (rows > 128) offer(128, 256, depth, 2, 1);
  offer(128, 256, depth, 1, 2);
  offer(128, 256, depth, 2, 1);
  offer(128, 128, depth, 1, 2);
}

}  // namespace

void rank_gemm(RankingContext& context) {
  const Gemm gemm(context.fusion);
  GemmRule rule(context, gemm);
  const auto takes = [&](const Engine& engine) {
    if (!context.admits(engine)) return false;
    const bool is_fallback = context.mode == Mode::fallback;
    if (!is_fallback && context.least(gemm.k()) > 0) return true;
    context.refuse(engine, is_fallback ? "the mode is fallback" : "the depth is 0");
    return false;
  };
  // Both are asked, so that both give their reason. They take the same products, except those with groups.
  const bool persistent = takes(engines::hopper_gemm);
  if (takes(engines::hopper_split)) {
    rule.offer_hopper();
  } else if (persistent) {
    offer_grouped(context, gemm);
  }
  if (context.candidates.empty()) offer_mma_gemms(context);
  if (context.admits(engines::general_gemm)) rule.offer_general();
}

}  // namespace kiln
