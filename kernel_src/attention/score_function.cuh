// The graph's bias, score function and masks, and dropout, for the scores that a thread has in an
// accumulator.
//
//   bool has_score_function, has_mask_function, has_dropout;  // the first is also set by a bias
//   ScoreResult evaluate(params, ScoreAt, float score);        // if either of the first two is
//   bool stages_bias;  // evaluate() leaves the bias to sm90/staged_bias.cuh
#pragma once

#include "attention/sequences.cuh"
#include "ptx/math.cuh"
#include "tile/philox.cuh"
#include "tile/pointwise_ops.cuh"
#include "tile/view.cuh"

namespace kiln {

// As a View of [batch, heads, queries, keys] takes it, and then as ScoreIndex has it.
struct ScoreAt {
  int batch[2];
  int row, column;
  int key, diagonal;
};

// What a kernel leaves unused is never computed.
struct ScoreResult {
  float logit;
  float slope;  // of the logit, by the score
  bool is_visible;
};

// Turns the queries and the keys that a sequence uses into the indices that the functions see.
template <class Config>
class ScoreIndices {
 public:
  ScoreIndices() = default;
  ScoreIndices(const typename Config::Params& params, int sequence) : sequence_(sequence) {
    const Tokens<Config, true> keys(params, sequence);
    key_start_ = keys.used.first - keys.room.first;
    diagonal_ = keys.used.size() - Tokens<Config, false>(params, sequence).used.size();
  }

  ScoreAt at(int head, int query, int key) const {
    return {{sequence_, head}, query, key_start_ + key, key, query + diagonal_};
  }
  int sequence() const { return sequence_; }

 private:
  int sequence_ = 0, key_start_ = 0, diagonal_ = 0;
};

// If `RowsAreAligned`, a thread's two rows are those of one head and one aligned run of 16.
template <class Config, bool KeysAreRows, bool RowsAreAligned = true>
class ScoreFragment {
 public:
  using Params = typename Config::Params;

  ScoreFragment() = default;
  // Rows and columns count from the first that the sequence uses. The block's first column is a multiple
  // of 16.
  ScoreFragment(const Params& params, int sequence, const int (&heads)[2], const int (&rows)[2],
                int first_column, int lane)
      : indices_(params, sequence),
        heads_{heads[0], RowsAreAligned ? heads[0] : heads[1]},
        rows_{rows[0], RowsAreAligned ? rows[0] + 8 : rows[1]},
        first_column_(first_column + fragment_column(lane, 0)) {}

  // For accumulator i.
  ScoreAt at(int i) const {
    const int row = rows_[i / 2 % 2], column = first_column_ + fragment_column(0, i);
    return indices_.at(heads_[i / 2 % 2], KeysAreRows ? column : row, KeysAreRows ? row : column);
  }

  template <int Count>
  void apply_mask(const Params& params, float (&s)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) s[i] = Config::evaluate(params, at(i), 0).is_visible ? s[i] : -infinity();
  }

  // One counter serves the four scores that lie 8 queries and 8 keys apart, because a thread has all four
  // whichever side the rows are. The compiler shares the calls that come out equal.
  bool is_kept(const Params& params, int i) const {
    const int half = i / 2 % 2;
    const u32 row = RowsAreAligned ? rows_[0] : rows_[half] & ~8,
              column = first_column_ + (fragment_column(0, i) & ~8);
    const bool row_bit = RowsAreAligned ? half == 1 : (rows_[half] & 8) != 0,
               column_bit = (fragment_column(0, i) & 8) != 0;
    const Philox stream =
        philox(indices_.sequence() * params.heads + heads_[half], params.seed[1], params.seed[0]);
    const Philox draws =
        philox(KeysAreRows ? column : row, (KeysAreRows ? row : column) ^ stream.second, stream.first);
    const u32 word = (KeysAreRows ? column_bit : row_bit) ? draws.second : draws.first;
    return ((KeysAreRows ? row_bit : column_bit) ? word >> 16 : word & 0xffff) >=
           static_cast<u32>(params.least_kept_draw);
  }

 private:
  ScoreIndices<Config> indices_;
  int heads_[2] = {}, rows_[2] = {};
  int first_column_ = 0;
};

// Narrows a tile's blocks to what mask_spans.cuh found for its rows, which are `tokens` of the tensors, in
// `heads` heads. Used by a whole warp.
template <class Config, int BlockColumns, bool KeysAreRows>
void skip_masked_blocks(const typename Config::Params& params, int sequence, int first_head, int heads,
                        Interval tokens, Interval& blocks, Interval& unmasked_blocks) {
  const int length = KeysAreRows ? params.keys : params.queries;
  const i64 batch = Tokens<Config, KeysAreRows>::is_packed ? 0 : sequence;
  const auto* spans = reinterpret_cast<const MaskSpan*>(__builtin_assume_aligned(params.mask_spans, 16)) +
                      (Config::mask_reads_head ? batch * params.heads + first_head : batch) * length;
  MaskSpan span = MaskSpan::of_no_rows();
#pragma unroll 1
  for (int head = 0; head < (Config::mask_reads_head ? heads : 1); ++head, spans += length) {
#pragma unroll 1
    for (int token = tokens.first + lane_index(); token < tokens.end; token += 32) span.add(spans[token]);
  }
  span = {{__reduce_min_sync(full_mask, span.any.first), __reduce_max_sync(full_mask, span.any.end)},
          {__reduce_max_sync(full_mask, span.all.first), __reduce_min_sync(full_mask, span.all.end)}};
  blocks = span.visible_blocks<BlockColumns>();
  unmasked_blocks = span.unmasked_blocks<BlockColumns>();
}

}  // namespace kiln
