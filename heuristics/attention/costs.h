// Estimates how long attention's forward pass takes with given knobs. Only the order is meant to be right.
#pragma once

#include <cstdint>
#include <vector>
#include "heuristics/rule.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/attention/knobs.h"

namespace kiln {

// A split with fewer keys is all overhead.
constexpr int least_split = 256;

// An attention at its bucket's typical sizes.
struct AttentionShape {
  explicit AttentionShape(const RankingContext& context);

  // Of one sequence and KV head.
  std::int64_t rows() const { return queries * attention.heads_per_key_head; }
  bool is_decoding() const { return rows() <= 64 || queries == 1; }
  bool tiles_are_equal() const;

  // The greatest divisor of a KV head's query heads that is at most `most`; at least 1.
  int dividing_heads(std::int64_t most) const;

  // These take resolved knobs.
  std::int64_t tiles(int tile_m, int pack_gqa) const;
  // The packs whose keys and values take up to a third of L2.
  int section(int pack_gqa, const GpuProfile& gpu) const;

  // As a section: neighbouring blocks take neighbouring heads, and so read neighbouring memory.
  static constexpr int all_heads = 1 << 20;

  Attention attention;
  std::int64_t sequences;
  std::int64_t queries;  // of a typical sequence
  std::int64_t keys;     // those of them that its window leaves
};

// Offers the choices, each also with its keys split where that would fill idle SMs, in the order of their
// estimated times. Their knobs must be resolved.
template <class EngineKnobs>
void offer_fastest_first(RankingContext& context, const AttentionShape& shape,
                         const std::vector<EngineKnobs>& choices);

}  // namespace kiln
