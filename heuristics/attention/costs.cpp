// Estimates how long attention's forward pass takes with given knobs. Only the order is meant to be right.
#include "heuristics/attention/costs.h"
#include <algorithm>
#include <bit>
#include <cmath>
#include "jit/support/math.h"
#include "kernel_src/tile/mask.cuh"

namespace kiln {

AttentionShape::AttentionShape(const RankingContext& context)
    : attention(context.fusion), sequences(std::max<std::int64_t>(context.typical(attention.sequences), 1)) {
  const auto per_sequence = [&](const Expr& length, AttentionOp::Input offsets) {
    return ceil_div(context.typical(length), attention.has(offsets) ? sequences : 1);
  };
  queries = per_sequence(attention.queries, AttentionOp::cu_seqlens_q);
  keys = per_sequence(attention.keys, AttentionOp::cu_seqlens_kv);
  if (attention.op.window_left >= 0) keys = std::min(keys, attention.op.window_left + queries);
}

bool AttentionShape::tiles_are_equal() const {
  return attention.op.window_right < 0 && attention.op.window_left < 0 &&
         !attention.has(AttentionOp::cu_seqlens_q) && !attention.has(AttentionOp::seqlens_q) &&
         !attention.has(AttentionOp::seqlens_kv) && !attention.has(AttentionOp::kv_starts) &&
         !attention.has_mask_function();
}

int AttentionShape::dividing_heads(std::int64_t most) const {
  auto divisor = static_cast<int>(std::clamp<std::int64_t>(most, 1, attention.heads_per_key_head));
  while (attention.heads_per_key_head % divisor != 0) --divisor;
  return divisor;
}

std::int64_t AttentionShape::tiles(int tile_m, int pack_gqa) const {
  return sequences * (attention.heads / pack_gqa) * ceil_div(queries, tile_m / pack_gqa);
}

int AttentionShape::section(int pack_gqa, const GpuProfile& gpu) const {
  const std::int64_t bytes =
      keys * (attention.head_size + attention.value_size) * dtype_bits(attention.op.operand_dtype) / 8;
  const std::uint64_t key_heads =
      std::max<std::int64_t>(gpu.l2_bytes / 3 / std::max<std::int64_t>(bytes, 1), 1);
  const std::uint64_t packs = std::bit_floor(key_heads) * attention.heads_per_key_head / pack_gqa;
  return static_cast<int>(std::min<std::uint64_t>(packs, all_heads));
}

namespace {

// In microseconds on an H100, for 64 rows, 64 keys, four warps and heads of 128. They are fitted to
// build/sweep's times of the shapes that scripts/bench/rules.py draws with seeds 1 to 3, and long_neighbours
// with 11 and 12 too.
struct Costs {
  // A block of keys keeps the SM busy for these.
  double mma, softmax, fragments, copies, barrier;
  double widening;  // of FP8 operands in software, for the keys after the first 64
  // And it waits for these, which other warps on the SM can hide.
  double latency, softmax_latency;
  // Each tile loads its queries and stores its output, and a new block takes time to start.
  double output, rows, start;
  // How far tiles of unequal lengths level the last wave, and how much of its neighbours' work delays the
  // longest tile.
  double levelling, crowding;
  double long_neighbours;  // how far those neighbours are as long as it, where the longest tiles fill the
                           // first wave
  double clumping;         // of the last wave on the SMs that finish the one before first
  double merge, merge_traffic;
  double tie_break;  // a part of the time, for each doubling of a side: in a near tie, the smaller tile has
                     // done better
};

constexpr Costs mma_costs{.mma = 0.395,
                          .softmax = 0.062,
                          .fragments = 0.282,
                          .widening = 0.429,
                          .latency = 0.266,
                          .softmax_latency = 0.137,
                          .output = 0.768,
                          .start = 2.617,
                          .levelling = 0.744,
                          .crowding = 0.715,
                          .long_neighbours = 0.8,
                          .clumping = 0.215,
                          .merge = 2.0,
                          .merge_traffic = 0.946,
                          .tie_break = 0.01};
constexpr Costs hopper_costs{.mma = 0.141,
                             .softmax = 0.072,
                             .copies = 0.084,
                             .barrier = 0.029,
                             .latency = 0.112,
                             .softmax_latency = 0.18,
                             .output = 0.191,
                             .rows = 0.436,
                             .start = 2.24,
                             .levelling = 0.586,
                             .crowding = 0.465,
                             .merge = 1.49,
                             .merge_traffic = 1.3};

constexpr double bytes_per_us = 3e6;

// How an engine runs a tile.
struct Block {
  Block(const AttentionShape& shape, const MmaAttentionKnobs& knobs)
      : costs(mma_costs),
        warpgroups(knobs.warps / 4),
        resident(knobs.blocks_per_sm),
        widens(shape.attention.op.operand_dtype == DType::e4m3 && knobs.promote == 0) {}

  Block(const AttentionShape& shape, const HopperAttentionKnobs& knobs)
      : costs(hopper_costs),
        warpgroups(knobs.tile_m / 64),
        resident(
            warpgroups == 1 && std::max(shape.attention.head_size, shape.attention.value_size) <= 64 ? 2 : 1),
        is_persistent(knobs.schedule != HopperAttentionKnobs::one_tile) {
    // With heads of 64, the softmax is longer than the GEMM that it would hide under, and short tiles
    // have few plain blocks.
    if (knobs.overlap != 0 && shape.attention.value_size > 64 && shape.keys >= 1024)
      costs.softmax_latency *= 0.3;
    // Long runs of the tall tile were this much slower than the costs say, with heads over 128 and with
    // dynamic tiles.
    if (warpgroups == 3)
      slowdown = (shape.attention.head_size > 128 ? 1.08 : 1) *
                 (knobs.schedule == HopperAttentionKnobs::dynamic ? 1.045 : 1);
    // Heads between 64 and 128 fill their boxes badly, so that L2 bounds them. The tall tile reads a third
    // less. It matters most where rows straddle L2's sectors.
    const int head_size = shape.attention.head_size;
    if (warpgroups == 3 && head_size > 64 && head_size < 128) slowdown = head_size % 16 == 0 ? 0.85 : 0.72;
  }

  Costs costs;
  int warpgroups;  // of four warps
  int resident;
  bool is_persistent = false;
  bool widens = false;
  double slowdown = 1;
};

// The blocks of keys that a sequence's tiles visit.
struct Lengths {
  Lengths(const AttentionShape& shape, const auto& knobs) {
    const AttentionOp& op = shape.attention.op;
    const int queries = std::max(clamped_length(shape.queries), 1);
    const int keys = clamped_length(shape.keys);
    const Mask mask{keys, op.bottom_right ? keys - queries : 0, clamped_length(op.window_left),
                    clamped_length(op.window_right)};
    const int tile_queries = knobs.tile_m / knobs.pack_gqa;
    const int tiles = divide_up(queries, tile_queries);
    const int samples = std::min(tiles, 64);
    for (std::int64_t sample = 0; sample < samples; ++sample) {
      const int first = static_cast<int>((2 * sample + 1) * tiles / (2 * samples)) * tile_queries;
      const int end = mask.visible(std::min(first + tile_queries, queries) - 1).end;
      const int blocks = std::max(divide_up(end, knobs.tile_n) - mask.visible(first).first / knobs.tile_n, 1);
      mean += 1.0 * blocks / samples;
      most = std::max<double>(most, blocks);
    }
    mean = std::max(mean / knobs.split_kv, 1.0);
    most = std::ceil(most / knobs.split_kv);
  }

  double mean = 0, most = 0;
};

double estimate(const AttentionShape& shape, const auto& knobs, const GpuProfile& gpu) {
  const Attention& attention = shape.attention;
  const Block block(shape, knobs);
  const Costs& cost = block.costs;
  const Lengths lengths(shape, knobs);
  const int splits = knobs.split_kv;
  const double m = knobs.tile_m / 64.0;
  const double n = knobs.tile_n / 64.0;
  const double head = (attention.head_size + attention.value_size) / 256.0;

  const double busy =
      n * (m * (cost.mma * head + cost.softmax) + (block.warpgroups * cost.fragments + cost.copies) * head) +
      block.warpgroups * cost.barrier + (block.widens ? cost.widening * m * (n - 1) * head : 0);
  const double idle = (cost.latency + n * m / block.warpgroups * cost.softmax_latency) / block.warpgroups;
  const double ends = m * (cost.output * head + cost.rows);
  // For so many tiles side by side on an SM.
  const auto wave = [&](double tiles, double blocks) {
    return tiles == 0 ? 0 : blocks * (tiles * busy + idle / tiles) + tiles * ends;
  };

  const std::int64_t tiles = std::max<std::int64_t>(shape.tiles(knobs.tile_m, knobs.pack_gqa), 1) * splits;
  const std::int64_t most_on_sm = ceil_div(tiles, gpu.sm_count);
  const std::int64_t full_waves = most_on_sm / block.resident;
  const double together = std::min<double>(most_on_sm, block.resident);
  const double rest = most_on_sm % block.resident;
  const double in_waves =
      full_waves * wave(block.resident, lengths.mean) +
      wave(rest == 0 || full_waves == 0 ? rest : std::lerp(rest, together, cost.clumping), lengths.mean);
  const double level = std::max(1.0 * tiles / gpu.sm_count, 1.0) / together * wave(together, lengths.mean);
  const double bulk =
      std::lerp(in_waves, level, cost.levelling * std::min(lengths.most / lengths.mean - 1, 1.0));
  // Under a causal mask the longest tile takes twice the mean, so a grid needs twice the tiles to fill the
  // GPU.
  const double filled = std::clamp(1.0 * tiles / (gpu.sm_count * block.resident) - 0.5, 0.0, 1.0);
  const double neighbour = std::lerp(lengths.mean, lengths.most, cost.long_neighbours * filled);
  const double longest = wave(1, lengths.most) + (together - 1) * (neighbour * busy + ends) * cost.crowding;
  const std::int64_t restarts = block.is_persistent ? 0 : ceil_div(most_on_sm, block.resident) - 1;
  const double compute = block.slowdown * std::max(bulk, longest) + restarts * cost.start / block.resident;

  const double rows = 1.0 * shape.sequences * shape.queries * attention.heads;
  const double key_rows = 1.0 * shape.sequences * shape.keys * attention.heads / attention.heads_per_key_head;
  const double memory = (rows + key_rows) * head * 32 * dtype_bits(attention.op.operand_dtype) / bytes_per_us;
  const double merge =
      cost.merge + cost.merge_traffic * splits * rows * attention.value_size * sizeof(float) / bytes_per_us;
  const double total = std::cbrt(std::pow(compute, 3) + std::pow(memory, 3)) + (splits > 1 ? merge : 0);
  return total * (1 + cost.tie_break * (m + n - 2));
}

}  // namespace

template <class EngineKnobs>
void offer_fastest_first(RankingContext& context, const AttentionShape& shape,
                         const std::vector<EngineKnobs>& choices) {
  Shortlist by_time;
  for (EngineKnobs knobs : choices) {
    const std::int64_t tiles = std::max<std::int64_t>(shape.tiles(knobs.tile_m, knobs.pack_gqa), 1);
    for (const int per_sm : {0, 1, Block(shape, knobs).resident}) {
      const std::int64_t splits = std::min(per_sm * context.gpu.sm_count / tiles, shape.keys / least_split);
      knobs.split_kv = static_cast<int>(std::clamp<std::int64_t>(splits, 1, 256));
      by_time.emplace(estimate(shape, knobs, context.gpu), knobs);
    }
  }
  offer_cheapest(context, by_time);
}

template void offer_fastest_first(RankingContext&, const AttentionShape&,
                                  const std::vector<HopperAttentionKnobs>&);
template void offer_fastest_first(RankingContext&, const AttentionShape&,
                                  const std::vector<MmaAttentionKnobs>&);

}  // namespace kiln
