// Evaluates a mask function once for each score, and leaves a MaskSpan for each row, so that attention can
// skip the blocks that it hides. Heads that share the mask share this work.
//
// Config has the members that sequences.cuh and score_function.cuh list, and:
//   bool keys_are_rows;
//   int rows = 1;  // of a block. Neighbouring threads should take neighbouring keys
#pragma once

#include "attention/score_function.cuh"
#include "ptx/shared.cuh"

namespace kiln {

template <class Config>
struct MaskSpans {
  static constexpr bool keys_are_rows = Config::keys_are_rows;

  struct alignas(16) Seen {
    Interval columns;
    int count;
  };

  static void run(const typename Config::Params& params) {
    auto& totals = shared_storage<Seen[Config::rows], Config::shared_bytes>();
    if (threadIdx.x < Config::rows) totals[threadIdx.x] = {MaskSpan::of_no_rows().any, 0};
    __syncthreads();
    pdl_launch_dependents();
    pdl_wait();

    const unsigned batch_head = blockIdx.x / params.tiles;
    const SequenceTile<Config, keys_are_rows, Config::rows> tile(params, batch_head / params.mask_heads,
                                                                 blockIdx.x % params.tiles);
    const int row = tile.used_rows().first + threadIdx.x % Config::rows;
    const bool is_live = row < tile.used_rows().end;
    Seen& total = totals[threadIdx.x % Config::rows];
    if (is_live) {
      const int columns = Tokens<Config, !keys_are_rows>(params, tile.sequence).used.size();
      const Mask window = window_of<keys_are_rows>(params, tile.tokens.used.size(), columns);
      const Seen seen =
          scan(params, {params, tile.sequence}, batch_head % params.mask_heads, row, window.visible(row));
      if (seen.count > 0) {
        atomicMin(&total.columns.first, seen.columns.first);
        atomicMax(&total.columns.end, seen.columns.end);
        atomicAdd(&total.count, seen.count);
      }
    }
    __syncthreads();
    if (!is_live || threadIdx.x >= Config::rows) return;
    const i64 place =
        i64{batch_head} * (keys_are_rows ? params.keys : params.queries) + tile.tokens.used.first + row;
    reinterpret_cast<MaskSpan*>(params.mask_spans)[place] = MaskSpan::of_row(total.columns, total.count);
  }

  // This thread's share of a row.
  static Seen scan(const typename Config::Params& params, const ScoreIndices<Config>& indices, int head,
                   int row, Interval columns) {
    Seen seen{MaskSpan::of_no_rows().any, 0};
#pragma unroll 4
    for (int column = columns.first + threadIdx.x / Config::rows; column < columns.end;
         column += Config::threads / Config::rows) {
      const ScoreAt at = indices.at(head, keys_are_rows ? column : row, keys_are_rows ? row : column);
      if (Config::evaluate(params, at, 0).is_visible)
        seen = {{min(seen.columns.first, column), column + 1}, seen.count + 1};
    }
    return seen;
  }
};

}  // namespace kiln
