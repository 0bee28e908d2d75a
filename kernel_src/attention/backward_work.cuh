// The tile scheduler of attention's backward pass. The workspace has a slot for each slot_queries queries of
// each head and sequence, with their RowStats and, if dQ is added atomically, its f32 accumulator.
//
//   int head_size = 128, value_size = 128, slot_queries = 64;
//   int dq_columns = 128;  using DqLayout = DqByLane<slot_queries>;  // 0 and absent without the accumulator
#pragma once

#include "attention/score_function.cuh"
#include "tile/dq_layout.cuh"

namespace kiln {

// A query that sees no key or lies past the sequence has an infinite LSE and a delta of 0, so P = dS = 0.
template <int Queries>
struct RowStats {
  float lse[Queries];    // in base 2, unless `is_coarse`
  float delta[Queries];  // rowsum(dO * O)
  // An LSE is so large that P needs a clamp, and might overflow in base 2. Always set with a score function.
  alignas(16) int is_coarse;
};

// Whether a tile may reach into rows that are not the sequence's, which can hold NaN.
template <class Config>
constexpr bool has_ragged_tiles = Config::packed_queries || Config::used_queries || Config::used_keys;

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
    const SequenceTile<Config, false, Config::slot_queries> found(params, batch[0], tile);
    tokens = {found.tokens.used.first + found.used_rows().first,
              found.tokens.used.first + found.used_rows().end};
  }

  int batch[2];  // as a View takes them: the batch entry and the head
  i64 index;
  Interval tokens;
};

// A tile of resident rows and the blocks of columns streamed past it: keys and queries, or the reverse.
struct BackwardWork {
  int sequence;
  int head;  // the first query head
  int heads;
  int key_head;
  int split;      // of the KV head's query heads
  Interval rows;  // within the sequence; empty for a tile that the sequence does not need
  int row_base;   // where the sequence's rows start in their tensor
  int column_base;
  int first_slot;   // of the head and sequence. The next head's is params.head_slots further
  Mask mask;        // which columns a row sees
  Interval blocks;  // may be empty
  Interval unmasked_blocks;
};

template <class Config>
int batch_of(const BackwardWork& work) {
  return Config::packed_queries ? 0 : work.sequence;
}

// Where the gradient of a resident row goes.
template <class Config>
RowIndex row_index(const BackwardWork& work, int row) {
  return {work.split, batch_of<Config>(work), work.row_base + row,
          Config::kv_resident ? work.key_head : work.head};
}

// Used by a whole warp. Resident rows serve params.resident_heads query heads, which params.head_splits tiles
// share.
template <class Config, bool KvResident, int Rows, int Columns>
class BackwardTileScheduler {
 public:
  explicit BackwardTileScheduler(const typename Config::Params& params) : params_(params) {}

  AttentionOrder order() const {
    return {static_cast<unsigned>(params_.batch_heads), static_cast<unsigned>(params_.tiles), 1,
            static_cast<unsigned>(params_.section), 1};
  }

  BackwardWork operator[](unsigned index) const {
    const AttentionOrder::Place place = order()[index];
    const unsigned splits = params_.head_splits, split = place.batch_head % splits;
    const auto heads_before = [&](unsigned part) { return part * params_.resident_heads / splits; };
    const unsigned first_head = place.batch_head / splits * params_.resident_heads + heads_before(split);
    // A causal mask makes the first keys the longest.
    const SequenceTile<Config, KvResident, Rows> tile(
        params_, first_head / params_.heads, KvResident ? params_.tiles - 1 - place.tile : place.tile);
    const Interval columns = Tokens<Config, !KvResident>(params_, tile.sequence).used;
    const Interval queries = KvResident ? columns : tile.tokens.used;

    BackwardWork work{.sequence = tile.sequence,
                      .head = static_cast<int>(first_head % params_.heads),
                      .heads = static_cast<int>(heads_before(split + 1) - heads_before(split)),
                      .split = static_cast<int>(split),
                      .rows = tile.used_rows(),
                      .row_base = tile.tokens.used.first,
                      .column_base = columns.first};
    work.key_head = static_cast<unsigned>(work.head) / params_.heads_per_key_head;
    work.first_slot =
        first_head * params_.head_slots +
        (Config::packed_queries ? first_packed_tile(tile.sequence, queries.first, Config::slot_queries) : 0);

    work.mask = window_of<KvResident>(params_, tile.tokens.used.size(), columns.size());
    if constexpr (Config::has_mask_function) {
      skip_masked_blocks<Config, Columns, KvResident>(
          params_, work.sequence, work.head, work.heads,
          {work.row_base + work.rows.first, work.row_base + work.rows.end}, work.blocks,
          work.unmasked_blocks);
    } else {
      work.blocks = work.mask.template visible_blocks<Columns>(work.rows);
      work.unmasked_blocks = work.mask.template unmasked_blocks<Columns>(work.rows);
    }
    return work;
  }

 private:
  const typename Config::Params& params_;
};

}  // namespace kiln
