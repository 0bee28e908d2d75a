// Fills the rows of a result that lie outside the lengths in use. A block takes `rows` tokens of one
// sequence.
//
// Config has the members that sequences.cuh lists, and:
//   bool of_keys;  int rows = 16, columns = 128;  auto* result(params, RowIndex);
#pragma once

#include "attention/spare_rows.cuh"

namespace kiln {

template <class Config>
struct FillPadding {
  static void run(const typename Config::Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    const int batch = blockIdx.x / params.tiles;
    const SequenceTile<Config, Config::of_keys, Config::rows> tile(params, batch, blockIdx.x % params.tiles);
    const Interval rows = tile.rows(tile.tokens.room.size());
    for (int token = tile.tokens.room.first + rows.first; token < tile.tokens.room.first + rows.end;
         ++token) {
      if (tile.tokens.used.contains(token)) continue;
      fill_token<Config::threads / 32, Config::columns>(
          params.value, batch, token, params.splits, params.result_heads, params.result_column_stride,
          [&](const RowIndex& at) { return Config::result(params, at); });
    }
  }
};

}  // namespace kiln
