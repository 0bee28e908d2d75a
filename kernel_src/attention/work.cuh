// The tile scheduler of attention's forward pass.
//
//   int head_size = 128, value_size = 128, page_size = 0;  // 0: not paged
//   int tile_m = 128, tile_n = 128, pack = 4, tile_queries = tile_m / pack;
//   bool split_kv;
//   bool packed_queries, packed_keys, used_keys;  // cu_seqlens_q, cu_seqlens_kv and seqlens_kv are given
#pragma once

#include "attention/sequences.cuh"

namespace kiln {

// A tile's rows are tile_queries queries of one head, then the same of the next, for `pack` query heads of
// one KV head (packed GQA).
struct Work {
  int sequence;
  int head;
  int split;
  Interval queries;  // within the sequence; empty for a tile that the sequence does not need
  int query_base;    // where the sequence starts in a packed tensor
  int key_base;
  Mask mask;
  Interval blocks;  // never empty: with no visible key, one block is visited and wholly masked
  Interval unmasked_blocks;
};

// Whether any query of the sequence sees a key in this key's page. The others may have been freed and hold
// NaN, which P = 0 does not cancel, and their entries in the page table may be junk.
template <class Config>
bool needs_page_of(const Work& work, int key) {
  constexpr unsigned page_size = Config::page_size;
  if (Config::has_window && key / page_size < work.mask.visible(0).first / page_size) return false;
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
            static_cast<unsigned>(params_.section)};
  }

  Work operator[](unsigned index) const {
    auto [batch_head, tile, split] = order()[index];
    const unsigned packs = params_.heads / Config::pack;
    Work work{.sequence = static_cast<int>(batch_head / packs),
              .head = static_cast<int>(batch_head % packs * Config::pack),
              .split = split};

    int queries = params_.queries;
    if constexpr (Config::packed_queries) {
      work.sequence =
          sequence_of<Config::tile_queries>(tile, params_.cu_seqlens_q, params_.sequences, queries);
      const Interval tokens = tokens_of(params_.cu_seqlens_q, work.sequence, params_.queries);
      tile -= first_packed_tile(work.sequence, tokens.first, Config::tile_queries);
      work.query_base = tokens.first;
      queries = tile < 0 ? 0 : tokens.end - tokens.first;
    }
    work.queries = {greater(tile, 0) * Config::tile_queries,
                    lesser((tile + 1) * Config::tile_queries, queries)};

    int keys = params_.keys;
    if constexpr (Config::packed_keys) {
      const Interval tokens = tokens_of(params_.cu_seqlens_kv, work.sequence, params_.keys);
      work.key_base = tokens.first;
      keys = tokens.end - tokens.first;
    }
    if constexpr (Config::used_keys) keys = clamp(params_.seqlens_kv[work.sequence], 0, keys);

    work.mask = {keys, params_.bottom_right != 0 ? keys - queries : 0, params_.window_left,
                 params_.window_right};
    if constexpr (Config::page_size > 0) work.mask.keys = greater(work.mask.visible(queries - 1).end, 0);
    work.blocks = work.mask.visible_blocks<Config::tile_n>(work.queries);
    if constexpr (Config::split_kv) work.blocks = work.blocks.piece(split, params_.splits);
    if (work.blocks.empty()) {
      work.mask.keys = 0;
      work.blocks = {0, 1};
    }
    work.unmasked_blocks = work.mask.unmasked_blocks<Config::tile_n>(work.queries);
    return work;
  }

 private:
  const Params& params_;
};

}  // namespace kiln
