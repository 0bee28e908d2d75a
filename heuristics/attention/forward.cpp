// The ranking rules for attention. Their tiles were measured on an H100, in bf16 and e4m3.
#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "heuristics/attention/costs.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

struct ForwardTile {
  int m;
  int n;
  int stages;
  int q_stages;
};

// In each list, the first that fits a head size is the fastest for it. A third warpgroup keeps the tensor
// cores busier, but its taller tile wastes more at the diagonal and at the end of a sequence.
constexpr ForwardTile tall_tiles[] = {{192, 128, 2, 2}, {192, 96, 3, 1}, {192, 64, 4, 1}, {192, 64, 3, 1}};
constexpr ForwardTile tall_fp8_tiles[] = {{192, 128, 2, 2}, {192, 96, 3, 1}, {192, 80, 4, 1}};
constexpr ForwardTile square_tiles[] = {
    {128, 128, 2, 2}, {128, 128, 2, 1}, {128, 96, 2, 1}, {128, 64, 2, 1}, {128, 32, 2, 1}};
// More loads in flight than two stages make memory slower, most of all over pages.
constexpr ForwardTile decode_tiles[] = {{64, 128, 2, 1}, {64, 64, 2, 1}};

// As m and n. The small ones are for wide heads, whose warps share their rows, and for functions that take
// many registers.
using MmaTiles = std::span<const std::pair<int, int>>;
constexpr std::pair<int, int> usual_mma_tiles[] = {{128, 128}, {128, 64}, {64, 128}, {64, 64}};
constexpr std::pair<int, int> small_mma_tiles[] = {{64, 64}, {64, 32}, {32, 64},
                                                   {32, 32}, {16, 64}, {16, 32}};

std::optional<HopperAttentionKnobs> first_fit(const RankingContext& context, const AttentionShape& shape,
                                              std::span<const ForwardTile> tiles, bool packs_all) {
  for (const ForwardTile& tile : tiles) {
    HopperAttentionKnobs knobs{
        .tile_m = tile.m, .tile_n = tile.n, .stages = tile.stages, .q_stages = tile.q_stages};
    if (packs_all) knobs.pack_gqa = shape.dividing_heads(tile.m);
    if (const auto resolved = context.fitted(knobs)) return resolved;
  }
  return std::nullopt;
}

// A pass over the FP8 values saves 8% of the kernel's time, which pays once each is used by some 4,000 rows:
// half of these, under a causal mask. A cache may be far longer than the part in use.
bool gains_from_widening_first(const AttentionShape& shape) {
  const Attention& attention = shape.attention;
  return attention.page_size == 0 && !attention.has(AttentionOp::seqlens_kv) &&
         std::min(shape.queries, shape.keys) * attention.heads_per_key_head >= 8192;
}

void rank_hopper(RankingContext& context, const AttentionShape& shape) {
  std::vector<HopperAttentionKnobs> choices;
  if (auto knobs = first_fit(context, shape, decode_tiles, true)) {
    knobs->section = AttentionShape::all_heads;
    knobs->evict_first = shape.rows() <= 64 ? 1 : 0;
    choices.push_back(*knobs);
    // Memory bounds decoding, so this tile leads. Taller ones follow, for the tuner.
    if (shape.is_decoding()) offer_fastest_first(context, shape, choices);
  }
  using Tiles = std::span<const ForwardTile>;
  const bool is_fp8 = shape.attention.op.operand_dtype == DType::e4m3;
  for (const Tiles tiles : {Tiles(square_tiles), is_fp8 ? Tiles(tall_fp8_tiles) : tall_tiles}) {
    auto knobs = first_fit(context, shape, tiles, shape.queries < 128);
    if (!knobs) continue;
    if (is_fp8 && gains_from_widening_first(shape)) knobs->widen = 1;
    if (shape.tiles_are_equal()) {
      knobs->schedule = HopperAttentionKnobs::strided;
    } else {
      knobs->section = shape.section(knobs->pack_gqa, context.gpu);
      // A dynamic schedule costs a launch, which pays only if blocks have several each.
      knobs->schedule = shape.tiles(knobs->tile_m, knobs->pack_gqa) > 2 * context.gpu.sm_count
                            ? HopperAttentionKnobs::dynamic
                            : HopperAttentionKnobs::one_tile;
    }
    choices.push_back(*knobs);
  }
  offer_fastest_first(context, shape, choices);
}

// A block fills an SM, so the keys are split until each SM has one.
void rank_hopper_wide(RankingContext& context, const AttentionShape& shape) {
  constexpr int tile_m = 64;
  const int pack_gqa = shape.dividing_heads(tile_m);
  const std::int64_t tiles = std::max<std::int64_t>(shape.tiles(tile_m, pack_gqa), 1);
  const auto splits =
      std::clamp<std::int64_t>(std::min(context.gpu.sm_count / tiles, shape.keys / least_split), 1, 256);
  for (const int split_kv : {static_cast<int>(splits), 1}) {
    for (const int tile_n : {64, 32}) {
      context.offer(HopperWideAttentionKnobs{
          .tile_n = tile_n,
          .pack_gqa = pack_gqa,
          .split_kv = split_kv,
          .section = shape.is_decoding() ? AttentionShape::all_heads : shape.section(pack_gqa, context.gpu),
          .evict_first = shape.rows() <= tile_m ? 1 : 0});
    }
  }
}

// The same for every dtype and architecture: the engine says which tiles fit, and how many of
// each share an SM.
Unsupported rank_mma(RankingContext& context, const AttentionShape& shape, MmaTiles tiles) {
  std::vector<MmaAttentionKnobs> choices;
  Unsupported reason;
  for (const auto& [m, n] : tiles) {
    MmaAttentionKnobs knobs{.tile_m = m, .tile_n = n};
    if (shape.queries < 128) knobs.pack_gqa = shape.dividing_heads(m);
    Choice choice = knobs;
    reason = choice.resolve_knobs(context.fusion, context.gpu);
    if (reason) continue;
    knobs = *choice.as<MmaAttentionKnobs>();
    // The last section's longest tiles end with the rest if it has two tiles for each block that runs at
    // once.
    const std::int64_t two_waves =
        ceil_div(2 * context.gpu.sm_count * knobs.blocks_per_sm,
                 std::max<std::int64_t>(ceil_div(shape.queries, m / knobs.pack_gqa), 1));
    const int section = std::max(shape.section(knobs.pack_gqa, context.gpu),
                                 shape.tiles_are_equal() ? 1 : static_cast<int>(two_waves));
    knobs.section = shape.is_decoding() ? AttentionShape::all_heads : section;
    choices.push_back(knobs);
  }
  offer_fastest_first(context, shape, choices);
  return choices.empty() ? reason : std::nullopt;
}

// For the tuner. Nothing was measured, so they follow the first choice on mma.sync where they can.
void offer_blackwell(RankingContext& context, const AttentionShape& shape, const MmaAttentionKnobs& first) {
  if (context.gpu.has(Feature::block_scaled_mma) && context.admits(engines::sm120_attention)) {
    for (const int transposes_bytes : {1, 0}) context.offer(Sm120AttentionKnobs{first, transposes_bytes});
  }
  if (!context.gpu.has(Feature::tcgen05) || !context.admits(engines::sm100_attention)) return;
  for (const int m : {256, 128}) {
    if (m == 256 && shape.rows() <= 128) continue;
    auto knobs =
        context.fitted(Sm100AttentionKnobs{.tile_m = m,
                                           .pack_gqa = shape.queries < m ? shape.dividing_heads(m) : derived,
                                           .split_kv = first.split_kv});
    if (!knobs) continue;
    knobs->section =
        shape.is_decoding() ? AttentionShape::all_heads : shape.section(knobs->pack_gqa, context.gpu);
    context.offer(*knobs);
    knobs->schedule = shape.tiles_are_equal() ? HopperAttentionKnobs::strided : HopperAttentionKnobs::dynamic;
    if (shape.tiles(m, knobs->pack_gqa) > context.gpu.sm_count) context.offer(*knobs);
  }
}

}  // namespace

void rank_attention(RankingContext& context) {
  const AttentionShape shape(context);
  if (context.mode == Mode::fallback) {
    context.refuse(engines::hopper_attention, "the mode is fallback");
  } else if (context.admits(engines::hopper_attention)) {
    rank_hopper(context, shape);
  } else if (shape.attention.is_wide() && context.admits(engines::hopper_wide_attention)) {
    rank_hopper_wide(context, shape);
  }
  if (!context.candidates.empty() || !context.admits(engines::mma_attention)) return;
  if (shape.attention.is_wide() || rank_mma(context, shape, usual_mma_tiles)) {
    if (Unsupported reason = rank_mma(context, shape, small_mma_tiles))
      context.refuse(engines::mma_attention, *reason);
  }
  if (context.mode != Mode::fallback && !context.candidates.empty())
    offer_blackwell(context, shape, context.candidates.front().as<MmaAttentionKnobs>().value());
}

}  // namespace kiln
