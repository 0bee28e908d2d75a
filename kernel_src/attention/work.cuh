// The tile scheduler of attention's forward pass.
//
//   int head_size = 128, value_size = 128, page_size = 0;  // 0: not paged
//   int tile_m = 128, tile_n = 128, pack = 4, tile_queries = tile_m / pack;
//   bool split_kv;
//
// and the members that sequences.cuh and score_function.cuh list.
#pragma once

#include "attention/score_function.cuh"

namespace kiln {

// A tile's rows are tile_queries queries of one head, then the same of the next, for `pack` query heads of
// one KV head (packed GQA).
struct Work {
  int sequence;
  int head;
  int split;
  Interval queries;  // within the sequence; empty for a tile that the sequence does not need
  int query_base;    // where the sequence starts in a packed tensor
  int key_base;      // the same, past any padding
  Mask mask;
  Interval blocks;  // never empty: with no visible key, one block is visited and wholly masked
  Interval unmasked_blocks;
};

// A key's place among its sequence's pages.
template <class Config>
int paged_place(const Work& work, int key) {
  return Config::has_kv_starts ? work.key_base + key : key;
}

// Whether any query of the sequence sees a key in this key's page. The others may have been freed and hold
// NaN, which P = 0 does not cancel, and their entries in the page table may be junk.
template <class Config>
bool needs_page_of(const Work& work, int key) {
  const auto page = [&](int of) { return paged_place<Config>(work, of) / unsigned{Config::page_size}; };
  if (Config::has_window && page(key) < page(work.mask.visible(0).first)) return false;
  return key < work.mask.keys;
}

// Used by a whole warp.
template <class Config>
class TileScheduler {
 public:
  using Params = typename Config::Params;

  explicit TileScheduler(const Params& params) : params_(params) {}

  AttentionOrder order() const {
    return {static_cast<unsigned>(params_.batch_heads), static_cast<unsigned>(params_.tiles),
            Config::split_kv ? static_cast<unsigned>(params_.splits) : 1,
            static_cast<unsigned>(params_.section), static_cast<unsigned>(params_.last_section)};
  }

  Work operator[](unsigned index) const {
    const auto [batch_head, place, split] = order()[index];
    const unsigned packs = params_.heads / Config::pack;
    const SequenceTile<Config, false, Config::tile_queries> tile(params_, batch_head / packs, place);
    const Interval keys = Tokens<Config, true>(params_, tile.sequence).used;
    const int queries = tile.tokens.used.size();
    Work work{.sequence = tile.sequence,
              .head = static_cast<int>(batch_head % packs * Config::pack),
              .split = split,
              .queries = tile.used_rows(),
              .query_base = tile.tokens.used.first,
              .key_base = keys.first,
              .mask = window_of<false>(params_, queries, keys.size())};

    if constexpr (Config::page_size > 0) work.mask.keys = greater(work.mask.visible(queries - 1).end, 0);
    if constexpr (Config::has_mask_function) {
      skip_masked_blocks<Config, Config::tile_n, false>(
          params_, work.sequence, work.head, Config::pack,
          {work.query_base + work.queries.first, work.query_base + work.queries.end}, work.blocks,
          work.unmasked_blocks);
    } else {
      work.blocks = work.mask.visible_blocks<Config::tile_n>(work.queries);
    }
    if constexpr (Config::split_kv) work.blocks = work.blocks.piece(split, params_.splits);
    if (work.blocks.empty()) {
      work.mask.keys = 0;
      work.blocks = {0, 1};
    }
    if (!Config::has_mask_function || work.mask.keys == 0)
      work.unmasked_blocks = work.mask.unmasked_blocks<Config::tile_n>(work.queries);
    return work;
  }

 private:
  const Params& params_;
};

}  // namespace kiln
