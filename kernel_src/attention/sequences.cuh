// Finds the tokens of each sequence. Offsets and lengths are the caller's data, so they are clamped: wrong
// ones give wrong results, but never an access outside the tensors.
//
//   bool packed_queries, packed_keys;  // cu_seqlens_q and cu_seqlens_kv are given
//   bool used_queries, used_keys, has_kv_starts;  // seqlens_q, seqlens_kv and kv_starts are given
#pragma once

#include "ptx/thread.cuh"
#include "tile/attention_order.cuh"
#include "tile/mask.cuh"

namespace kiln {

// A row of a tensor like q. Each index is 0 where the tensor lacks that axis.
struct RowIndex {
  int split, batch, token, head;
};

inline int clamp(int value, int least, int most) { return min(max(value, least), most); }

inline Interval tokens_of(const int* offsets, int sequence, int tokens) {
  const int first = clamp(offsets[sequence], 0, tokens);
  return {first, clamp(offsets[sequence + 1], first, tokens)};
}

// The last sequence that starts at or before `tile`. A whole warp narrows the search 32-fold in each round.
template <int TileTokens>
int sequence_of(int tile, const int* offsets, int sequences, int tokens) {
  int first = 0;
  for (int count = sequences; count > 1;) {
    const int step = divide_up(count, 32);
    const int probe = first + lane_index() * step;
    const bool starts_before = lane_index() * step < count &&
                               first_packed_tile(probe, clamp(offsets[probe], 0, tokens), TileTokens) <= tile;
    const int passed = (31 - __clz(__ballot_sync(full_mask, starts_before) | 1)) * step;
    first += passed;
    count = min(step, count - passed);
  }
  return first;
}

// The queries or the keys of one sequence, as places along their tensor's axis of tokens.
template <class Config, bool OfKeys>
struct Tokens {
  static constexpr bool is_packed = OfKeys ? Config::packed_keys : Config::packed_queries;

  static const int* offsets(const typename Config::Params& params) {
    if constexpr (OfKeys) {
      return params.cu_seqlens_kv;
    } else {
      return params.cu_seqlens_q;
    }
  }

  Tokens(const typename Config::Params& params, int sequence)
      : room{0, OfKeys ? params.keys : params.queries} {
    if constexpr (is_packed) room = tokens_of(offsets(params), sequence, room.end);
    used = room;
    if constexpr (!OfKeys && Config::used_queries)
      used.end = room.first + clamp(params.seqlens_q[sequence], 0, room.size());
    if constexpr (OfKeys && Config::used_keys)
      used.end = room.first + clamp(params.seqlens_kv[sequence], 0, room.size());
    if constexpr (OfKeys && Config::has_kv_starts)
      used.first += clamp(params.kv_starts[sequence], 0, used.size());
  }

  Interval room;
  Interval used;  // the rest is padding
};

// A tile of one sequence's queries or keys. Dense sequences all have the same tiles, and packed ones share
// one row of tiles, of which some are spare. Used by a whole warp.
template <class Config, bool OfKeys, int Rows>
struct SequenceTile {
  using Side = Tokens<Config, OfKeys>;

  SequenceTile(const typename Config::Params& params, int batch, int tile)
      : sequence(sequence_at(params, batch, tile)),
        tokens(params, sequence),
        index(Side::is_packed ? tile - first_packed_tile(sequence, tokens.room.first, Rows) : tile) {}

  // Among so many of the sequence's tokens. Empty for a tile that they do not need.
  Interval rows(int count) const {
    return {greater(index, 0) * Rows, lesser((index + 1) * Rows, index < 0 ? 0 : count)};
  }
  Interval used_rows() const { return rows(tokens.used.size()); }

  static int sequence_at(const typename Config::Params& params, int batch, int tile) {
    if constexpr (Side::is_packed)
      return sequence_of<Rows>(tile, Side::offsets(params), params.sequences,
                               OfKeys ? params.keys : params.queries);
    else
      return batch;
  }

  int sequence;
  Side tokens;
  int index;  // within the sequence
};

// The built-in mask of a sequence, as its queries see the keys; or the reverse.
template <bool KeysAreRows>
Mask window_of(const auto& params, int rows, int columns) {
  return {columns, params.bottom_right != 0 ? columns - rows : 0,
          KeysAreRows ? params.window_right : params.window_left,
          KeysAreRows ? params.window_left : params.window_right};
}

}  // namespace kiln
