// Finds what a block of attention's backward pass covers.
//
// The workspace has a slot for each Config::slot_queries queries of each head and sequence. It holds their
// Statistics and, if blocks add to dQ together, its f32 sums.
#pragma once

#include "attention/sequences.cuh"
#include "tile/query_sums.cuh"

namespace kiln {

// Queries that see no key or lie past the sequence have an infinite log2_sum and a delta of 0, so their
// probabilities and gradients come out as 0.
template <int Queries>
struct Statistics {
  float log2_sum[Queries];
  float delta[Queries];  // dO . O
};

// A tile of one sequence's queries or keys.
struct SequenceTile {
  int sequence;
  Interval tokens;  // of the whole sequence, in the tensors
  Interval rows;    // within the sequence; empty for a tile that the sequence does not need
};

// Used by a whole warp. Dense sequences all have the same tiles, and packed ones share one row of tiles.
template <class Config, bool OfKeys, int Rows>
SequenceTile find_tile(const typename Config::Params& params, int tile) {
  SequenceTile found{0, {0, OfKeys ? params.keys : params.queries}};
  if constexpr (Config::packed) {
    const int* offsets = OfKeys ? params.cu_seqlens_kv : params.cu_seqlens_q;
    found.sequence = sequence_of<Rows>(tile, offsets, params.sequences, found.tokens.end);
    found.tokens = tokens_of(offsets, found.sequence, found.tokens.end);
    tile -= first_packed_tile(found.sequence, found.tokens.first, Rows);
  }
  if (tile >= 0) found.rows = {tile * Rows, lesser((tile + 1) * Rows, found.tokens.end - found.tokens.first)};
  return found;
}

// What a block of the passes before and after the products covers. Neighbouring blocks take neighbouring
// heads, and so neighbouring memory.
template <class Config>
struct QuerySlot {
  explicit QuerySlot(const typename Config::Params& params) {
    const unsigned heads = params.heads;
    const int tile = blockIdx.x / heads % params.head_slots;
    batch[0] = blockIdx.x / heads / params.head_slots;
    batch[1] = blockIdx.x % heads;
    index = (batch[0] * params.heads + batch[1]) * params.head_slots + tile;
    const SequenceTile found = find_tile<Config, false, Config::slot_queries>(params, tile);
    tokens = {found.tokens.first + found.rows.first, found.tokens.first + found.rows.end};
  }

  int batch[2];  // as a View takes them: the batch entry and the head
  i64 index;
  Interval tokens;
};

// A block holds a tile of rows and streams blocks of columns past it: keys and then queries, or the reverse.
struct BackwardWork {
  int batch;  // 0 if the sequences are packed
  int head;   // the first query head
  int key_head;
  int part;       // of the key head's query heads
  Interval rows;  // within the sequence; empty for a tile that the sequence does not need
  int row_base;   // where the sequence starts in a packed tensor
  int column_base;
  int first_slot;   // of the head and sequence. The next head's is params.head_slots further
  Mask mask;        // which columns a row sees
  Interval blocks;  // may be empty
  Interval clear_blocks;
};

// Where the gradient of a held row goes.
template <class Config>
RowIndex row_index(const BackwardWork& work, int row) {
  return {work.part, work.batch, work.row_base + row, Config::holds_keys ? work.key_head : work.head};
}

// Used by a whole warp. A tile of `Rows` keys serves params.tile_heads query heads, and one of queries one.
template <class Config, bool HoldsKeys, int Rows, int Columns>
class BackwardWorkFinder {
 public:
  explicit BackwardWorkFinder(const typename Config::Params& params) : params_(params) {}

  AttentionOrder order() const {
    return {static_cast<unsigned>(params_.streams), static_cast<unsigned>(params_.tiles), 1,
            static_cast<unsigned>(params_.section)};
  }

  BackwardWork operator[](unsigned index) const {
    const AttentionOrder::Place place = order()[index];
    // A causal mask makes the first keys the longest.
    const SequenceTile tile =
        find_tile<Config, HoldsKeys, Rows>(params_, HoldsKeys ? params_.tiles - 1 - place.tile : place.tile);
    Interval columns{0, HoldsKeys ? params_.queries : params_.keys};
    if constexpr (Config::packed)
      columns =
          tokens_of(HoldsKeys ? params_.cu_seqlens_q : params_.cu_seqlens_kv, tile.sequence, columns.end);
    const Interval queries = HoldsKeys ? columns : tile.tokens;

    const unsigned first_head = place.stream * params_.tile_heads;
    BackwardWork work{.batch = static_cast<int>(first_head / params_.heads),
                      .head = static_cast<int>(first_head % params_.heads),
                      .rows = tile.rows,
                      .row_base = tile.tokens.first,
                      .column_base = columns.first};
    work.key_head = static_cast<unsigned>(work.head) / params_.heads_per_key_head;
    work.part =
        static_cast<unsigned>(work.head - work.key_head * params_.heads_per_key_head) / params_.tile_heads;
    work.first_slot = first_head * params_.head_slots +
                      first_packed_tile(tile.sequence, queries.first, Config::slot_queries);

    const int length = columns.end - columns.first;
    work.mask = {length, params_.bottom_right != 0 ? length - (tile.tokens.end - tile.tokens.first) : 0,
                 HoldsKeys ? params_.window_right : params_.window_left,
                 HoldsKeys ? params_.window_left : params_.window_right};
    work.blocks = work.mask.template touched_blocks<Columns>(work.rows);
    work.clear_blocks = work.mask.template clear_blocks<Columns>(work.rows);
    return work;
  }

 private:
  const typename Config::Params& params_;
};

}  // namespace kiln
