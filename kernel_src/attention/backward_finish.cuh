// The last launch of attention's backward pass, where dQ was summed in the workspace. A block scales and
// rounds one slot, and a thread takes a patch of it at a time.
#pragma once

#include "attention/backward_work.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
struct BackwardFinish {
  using Sums = typename Config::Sums;
  static constexpr int across = divide_up(Config::head_size, Sums::patch_columns);
  static constexpr int patches = Config::slot_queries / Sums::patch_queries * across;

  static void run(const typename Config::Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    const QuerySlot<Config> slot(params);
    if (slot.tokens.empty()) return;

    const float* sums = params.sums + slot.index * Config::slot_queries * Config::sum_columns;
    for (int patch = threadIdx.x; patch < patches; patch += Config::threads) {
      const int query = patch / across * Sums::patch_queries;
      const int column = patch % across * Sums::patch_columns;
      const auto* first =
          static_cast<const float*>(__builtin_assume_aligned(sums + Sums::index(query, column), 16));
      Strip<Sums::patch_columns> strips[Sums::patch_queries];
#pragma unroll
      for (int row = 0; row < Sums::patch_queries; ++row) {
#pragma unroll
        for (int i = 0; i < Sums::patch_columns; ++i)
          strips[row][i] = first[Sums::index(row, i)] * params.scale;
      }
#pragma unroll
      for (int row = 0; row < Sums::patch_queries; ++row)
        Config::dq(params, slot).store(slot.tokens.first + query + row, column, strips[row]);
    }
  }
};

}  // namespace kiln
