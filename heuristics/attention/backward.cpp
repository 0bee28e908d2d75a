// The ranking rules for attention's backward pass. Their tiles and thresholds were measured on an H100, in
// bf16.
#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "heuristics/attention/costs.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

struct BackwardTile {
  int resident;
  int streamed;
};

// In each list, the first that fits a head size is the fastest for it. The tall ones fit heads of up to 64,
// where a third warpgroup hides the exponentials, and are left out for short sequences.
constexpr BackwardTile key_tiles[] = {{192, 64}, {128, 128}, {128, 96}, {128, 64}, {128, 48}, {128, 32}};
constexpr BackwardTile query_tiles[] = {{192, 96}, {128, 128}, {128, 96}, {128, 64}, {128, 32}};
// The last fits every head size on every GPU.
constexpr BackwardTile mma_tiles[] = {{128, 96}, {128, 64}, {128, 32}, {64, 64},
                                      {64, 48},  {64, 32},  {64, 16}};
constexpr std::size_t most_mma_offers = 2;

struct BackwardShape : AttentionShape {
  explicit BackwardShape(const RankingContext& context)
      : AttentionShape(context),
        all_keys(std::max<std::int64_t>(ceil_div(context.typical(attention.keys),
                                                 attention.has(AttentionOp::cu_seqlens_kv) ? sequences : 1),
                                        1)) {}

  // Of the launch with resident K and V, before any split.
  std::int64_t resident_tiles(int rows) const {
    return sequences * (attention.heads / attention.heads_per_key_head) * ceil_div(all_keys, rows);
  }

  // The splits of a KV head's query heads that give up to `wanted_tiles`.
  int splits(int rows, int wanted_tiles) const {
    return dividing_heads(std::min<std::int64_t>(wanted_tiles / resident_tiles(rows), 256));
  }

  // Microseconds on an H100 for the launch with resident K and V and for adding up its splits, where the
  // sequences are `part` of their typical length.
  double estimate(int rows, int splits, int sm_count, double part) const {
    constexpr double per_score = 1.6 / (128 * 64), per_tile = 5, join = 5, join_per_element = 2.4e-6;
    const int sizes = attention.head_size + attention.value_size, sharing = attention.heads_per_key_head;
    const double key_heads = 1.0 * sequences * attention.heads / sharing;
    const double tiles = key_heads * std::ceil(all_keys * part / rows) * splits;
    const double head = queries * part * rows * per_score * sizes / 256;
    const double longest = ceil_div(sharing, splits) * head + per_tile;
    const double mean = (tiles_are_equal() ? 1 : 0.55) * head * sharing / splits + per_tile;
    const double waves = tiles / sm_count;
    const double all = tiles_are_equal() ? (std::ceil(waves) - 1) * mean + longest : waves * mean + 0.15 * longest;
    return std::max(all, longest) +
           (splits > 1 ? join + join_per_element * splits * key_heads * all_keys * part * sizes : 0);
  }

  // A bucket reaches down to half its typical length. Each split costs workspace, so it must gain something.
  int fastest_splits(int rows, int sm_count) const {
    const auto cost = [&](int splits) {
      double product = 1;
      for (const double part : {0.6, 0.8, 1.0}) product *= estimate(rows, splits, sm_count, part);
      return std::cbrt(product);
    };
    int best = 1;
    for (int splits = 2; splits <= std::min(attention.heads_per_key_head, 256); ++splits)
      best = cost(splits) < 0.97 * cost(best) ? splits : best;
    return best;
  }

  std::int64_t all_keys;  // of a typical sequence, whatever its window
};

void take_first_fit(const RankingContext& context, std::span<const BackwardTile> tiles,
                    int HopperBackwardKnobs::*resident, int HopperBackwardKnobs::*streamed,
                    HopperBackwardKnobs& knobs) {
  for (const BackwardTile& tile : tiles) {
    HopperBackwardKnobs trial = knobs;
    trial.*resident = tile.resident;
    trial.*streamed = tile.streamed;
    if (const auto resolved = context.fitted(trial)) {
      knobs = *resolved;
      return;
    }
  }
}

void offer_hopper(RankingContext& context, const BackwardShape& shape, bool adds_dq) {
  const Attention& attention = shape.attention;
  HopperBackwardKnobs knobs{.add_dq = adds_dq ? 1 : 0};
  const int first = shape.all_keys < 1024 ? 1 : 0;
  take_first_fit(context, std::span(key_tiles).subspan(first), &HopperBackwardKnobs::tile_m,
                 &HopperBackwardKnobs::tile_n, knobs);
  if (!adds_dq)
    take_first_fit(context, std::span(query_tiles).subspan(first), &HopperBackwardKnobs::dq_tile_m,
                   &HopperBackwardKnobs::dq_tile_n, knobs);
  if (std::max(attention.head_size, attention.value_size) <= 64) knobs.resident_stages = 2;

  const int wave = context.gpu.sm_count;
  const int splits = shape.fastest_splits(knobs.tile_m, wave);
  knobs.split_heads = splits;
  // A section of just under a wave keeps the least in L2. The long tiles of several heads balance better in
  // two.
  if (!shape.tiles_are_equal())
    knobs.section_tiles = (wave - wave / 8) * (splits < attention.heads_per_key_head ? 2 : 1);
  context.offer(knobs);
}

void rank_hopper(RankingContext& context, const BackwardShape& shape) {
  // Clearing and rounding dQ's accumulator pays only for long sequences, and heads that fill their boxes.
  const bool favours_adding = shape.all_keys >= 768 && shape.attention.head_size % 64 == 0;
  offer_hopper(context, shape, favours_adding);
  offer_hopper(context, shape, !favours_adding);
}

void rank_mma(RankingContext& context, const BackwardShape& shape) {
  // Tiles of unequal length balance only if the GPU has a few waves of them.
  const int wanted_tiles = context.gpu.sm_count * (shape.tiles_are_equal() ? 1 : 4);
  std::vector<MmaBackwardKnobs> choices;
  for (const auto& [m, n] : mma_tiles) {
    const int splits = shape.splits(m, wanted_tiles);
    if (m > 64 && (shape.all_keys <= 64 || 2 * shape.resident_tiles(m) * splits <= context.gpu.sm_count))
      continue;
    // Short sequences would leave too much of the last block empty.
    if (n > 64 && shape.queries < 1024) continue;
    MmaBackwardKnobs knobs{.tile_m = m, .tile_n = n, .split_heads = splits};
    if (!shape.tiles_are_equal()) knobs.section_tiles = wanted_tiles;
    if (const auto resolved = context.fitted(knobs)) choices.push_back(*resolved);
  }
  // A launch for dQ repeats two of the five GEMMs, which costs more than the next smaller tile does.
  std::stable_partition(choices.begin(), choices.end(), [](const MmaBackwardKnobs& knobs) {
    return knobs.add_dq != MmaBackwardKnobs::own_launch;
  });
  for (std::size_t i = 0; i < std::min(choices.size(), most_mma_offers); ++i) context.offer(choices[i]);
}

}  // namespace

void rank_attention_backward(RankingContext& context) {
  const BackwardShape shape(context);
  if (context.mode == Mode::fallback) {
    context.refuse(engines::hopper_backward, "the mode is fallback");
  } else if (context.admits(engines::hopper_backward)) {
    rank_hopper(context, shape);
  }
  if (context.candidates.empty() && context.admits(engines::mma_backward)) rank_mma(context, shape);
}

}  // namespace kiln
