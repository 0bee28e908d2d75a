// The ranking rules for attention's backward pass. Their tiles and thresholds were measured on an H100, in
// bf16.
#include <algorithm>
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
    const std::int64_t most = std::min<std::int64_t>(wanted_tiles / resident_tiles(rows), 256);
    // Uneven splits fall out of step and miss L2, but two of them are still 10% faster than none.
    return std::max(dividing_heads(most), most > 1 && attention.heads_per_key_head > 1 ? 2 : 1);
  }

  // For long sequences, adding up the splits' gradients costs little beside an idle part of the GPU. So these
  // are the fewest that give three waves of tiles even at half the typical length, which the bucket also
  // holds. More than four only cost workspace.
  int splits_of_long_sequences(int rows, int wave) const {
    const std::int64_t wanted = std::min<std::int64_t>(ceil_div(2 * 3 * wave, resident_tiles(rows)), 4);
    int most = 1;
    while (most < std::min(attention.heads_per_key_head, 256) && dividing_heads(most) < wanted) ++most;
    return dividing_heads(most);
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

  // Tiles of unequal length need two waves to balance.
  const int wave = context.gpu.sm_count;
  const int splits = std::min(shape.queries, shape.keys) >= 4096
                         ? shape.splits_of_long_sequences(knobs.tile_m, wave)
                         : shape.splits(knobs.tile_m, wave * (shape.tiles_are_equal() ? 1 : 2));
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
