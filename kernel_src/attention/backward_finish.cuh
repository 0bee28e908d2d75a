// The postprocess of attention's backward pass: scales and rounds dQ's f32 accumulator. A block takes one
// slot, and a thread a patch of it at a time. Beside backward_work.cuh's, Config has dq(params, slot), a
// View.
#pragma once

#include "attention/backward_work.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
struct BackwardFinish {
  using DqLayout = typename Config::DqLayout;
  static constexpr int across = divide_up(Config::head_size, DqLayout::patch_columns);
  static constexpr int patches = Config::slot_queries / DqLayout::patch_queries * across;

  static void run(const typename Config::Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    const QuerySlot<Config> slot(params);
    if (slot.tokens.empty()) return;

    const float* dq_accum = params.dq_accum + slot.index * Config::slot_queries * Config::dq_columns;
    for (int patch = threadIdx.x; patch < patches; patch += Config::threads) {
      const int query = patch / across * DqLayout::patch_queries;
      const int column = patch % across * DqLayout::patch_columns;
      const auto* first =
          static_cast<const float*>(__builtin_assume_aligned(dq_accum + DqLayout::index(query, column), 16));
      Strip<DqLayout::patch_columns> strips[DqLayout::patch_queries];
#pragma unroll
      for (int row = 0; row < DqLayout::patch_queries; ++row) {
#pragma unroll
        for (int i = 0; i < DqLayout::patch_columns; ++i)
          strips[row][i] = first[DqLayout::index(row, i)] * params.scale;
      }
#pragma unroll
      for (int row = 0; row < DqLayout::patch_queries; ++row)
        Config::dq(params, slot).store(slot.tokens.first + query + row, column, strips[row]);
    }
  }
};

}  // namespace kiln
