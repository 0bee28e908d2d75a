// Finds what a tile of attention covers.
#pragma once

#include "attention/sequences.cuh"

namespace kiln {

// A tile's rows are Config::tile_queries queries of one head, then the same of the next, for Config::pack
// heads that share their keys.
struct Work {
  int sequence;
  int head;
  int part;
  Interval queries;  // within the sequence; empty for a tile that the sequence does not need
  int query_base;    // where the sequence starts in a packed tensor
  int key_base;
  Mask mask;
  Interval blocks;  // never empty: with no visible key, one block is visited and wholly masked
  Interval clear_blocks;
};

// Used by a whole warp.
template <class Config>
class WorkFinder {
 public:
  using Params = typename Config::Params;

  explicit WorkFinder(const Params& params) : params_(params) {}

  AttentionOrder order() const {
    return {static_cast<unsigned>(params_.streams), static_cast<unsigned>(params_.tiles),
            Config::split ? static_cast<unsigned>(params_.parts) : 1, static_cast<unsigned>(params_.section)};
  }

  Work operator[](unsigned index) const {
    auto [stream, tile, part] = order()[index];
    const unsigned packs = params_.heads / Config::pack;
    Work work{.sequence = static_cast<int>(stream / packs),
              .head = static_cast<int>(stream % packs * Config::pack),
              .part = part};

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
    work.blocks = work.mask.touched_blocks<Config::tile_n>(work.queries);
    if constexpr (Config::split) work.blocks = work.blocks.piece(part, params_.parts);
    if (work.blocks.empty()) {
      work.mask.keys = 0;
      work.blocks = {0, 1};
    }
    work.clear_blocks = work.mask.clear_blocks<Config::tile_n>(work.queries);
    return work;
  }

 private:
  const Params& params_;
};

}  // namespace kiln
