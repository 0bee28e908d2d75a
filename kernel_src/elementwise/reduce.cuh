// Reduces any axes of a strided tensor. A block takes Config::across results, and blockIdx.y picks the part
// of the reduced elements that it folds; where there are several parts, a second launch folds those.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/shared.cuh"
#include "tile/reduction.cuh"

namespace kiln {

template <class Config>
struct Reduce {
  using Reduction = typename Config::Reduction;
  static constexpr int along = Config::threads / Config::across;

  struct Shared {
    float totals[along][Config::across];
  };

  static void run(const typename Config::Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const int column = threadIdx.x % Config::across;
    const int row = threadIdx.x / Config::across;
    const i64 result = static_cast<i64>(blockIdx.x) * Config::across + column;
    pdl_wait();
    pdl_launch_dependents();

    float total = Reduction::empty();
    if (result < params.results) {
      const auto* source = params.source + Config::kept_offset(params, result);
#pragma unroll 4
      for (i64 i = blockIdx.y * along + row; i < params.reduced; i += gridDim.y * along) {
        total = Reduction::fold(total, widen(source[Config::reduced_offset(params, i)]));
      }
    }
    for (int half = along / 2; half > 0; half /= 2) {
      if (row >= half && row < 2 * half) shared.totals[row][column] = total;
      __syncthreads();
      if (row < half) total = Reduction::fold(total, shared.totals[row + half][column]);
    }
    if (row == 0 && result < params.results) {
      params.destination[Config::result_offset(params, result) + blockIdx.y] =
          narrow<typename Config::Result>(total);
    }
  }
};

}  // namespace kiln
