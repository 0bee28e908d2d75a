// The tile scheduler of attention's backward pass. The workspace has a slot for each slot_queries queries of
// each head and sequence, with their RowStats and, if dQ is added atomically, its f32 accumulator.
//
//   bool packed;  int head_size = 128, value_size = 128, slot_queries = 64;
//   int dq_columns = 128;  using DqLayout = DqByLane<slot_queries>;  // 0 and absent without the accumulator
#pragma once

#include "attention/sequences.cuh"
#include "tile/dq_layout.cuh"

namespace kiln {

// A query that sees no key or lies past the sequence has an infinite LSE and a delta of 0, so P = dS = 0.
template <int Queries>
struct RowStats {
  float lse[Queries];    // in base 2
  float delta[Queries];  // rowsum(dO * O)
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

// What a block of the preprocess or postprocess covers. Neighbouring blocks take neighbouring heads, and so
// neighbouring memory.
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

// A tile of resident rows and the blocks of columns streamed past it: keys and queries, or the reverse.
struct BackwardWork {
  int batch;  // 0 if the sequences are packed
  int head;   // the first query head
  int key_head;
  int split;      // of the KV head's query heads
  Interval rows;  // within the sequence; empty for a tile that the sequence does not need
  int row_base;   // where the sequence starts in a packed tensor
  int column_base;
  int first_slot;   // of the head and sequence. The next head's is params.head_slots further
  Mask mask;        // which columns a row sees
  Interval blocks;  // may be empty
  Interval unmasked_blocks;
};

// Where the gradient of a resident row goes.
template <class Config>
RowIndex row_index(const BackwardWork& work, int row) {
  return {work.split, work.batch, work.row_base + row, Config::kv_resident ? work.key_head : work.head};
}

// Used by a whole warp. A tile of `Rows` keys serves params.tile_heads query heads, and one of queries one.
template <class Config, bool KvResident, int Rows, int Columns>
class BackwardTileScheduler {
 public:
  explicit BackwardTileScheduler(const typename Config::Params& params) : params_(params) {}

  AttentionOrder order() const {
    return {static_cast<unsigned>(params_.batch_heads), static_cast<unsigned>(params_.tiles), 1,
            static_cast<unsigned>(params_.section)};
  }

  BackwardWork operator[](unsigned index) const {
    const AttentionOrder::Place place = order()[index];
    // A causal mask makes the first keys the longest.
    const SequenceTile tile = find_tile<Config, KvResident, Rows>(
        params_, KvResident ? params_.tiles - 1 - place.tile : place.tile);
    Interval columns{0, KvResident ? params_.queries : params_.keys};
    if constexpr (Config::packed)
      columns =
          tokens_of(KvResident ? params_.cu_seqlens_q : params_.cu_seqlens_kv, tile.sequence, columns.end);
    const Interval queries = KvResident ? columns : tile.tokens;

    const unsigned first_head = place.batch_head * params_.tile_heads;
    BackwardWork work{.batch = static_cast<int>(first_head / params_.heads),
                      .head = static_cast<int>(first_head % params_.heads),
                      .rows = tile.rows,
                      .row_base = tile.tokens.first,
                      .column_base = columns.first};
    work.key_head = static_cast<unsigned>(work.head) / params_.heads_per_key_head;
    work.split =
        static_cast<unsigned>(work.head - work.key_head * params_.heads_per_key_head) / params_.tile_heads;
    work.first_slot = first_head * params_.head_slots +
                      first_packed_tile(tile.sequence, queries.first, Config::slot_queries);

    const int length = columns.end - columns.first;
    work.mask = {length, params_.bottom_right != 0 ? length - (tile.tokens.end - tile.tokens.first) : 0,
                 KvResident ? params_.window_right : params_.window_left,
                 KvResident ? params_.window_left : params_.window_right};
    work.blocks = work.mask.template visible_blocks<Columns>(work.rows);
    work.unmasked_blocks = work.mask.template unmasked_blocks<Columns>(work.rows);
    return work;
  }

 private:
  const typename Config::Params& params_;
};

}  // namespace kiln
