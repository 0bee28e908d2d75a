// Reduces any axes of a strided tensor. blockIdx.y picks the part of the reduced elements that a block takes;
// where there are several parts, a second launch reduces those. A mean's parts are to be summed.
//
// Config: threads, shared_bytes; across, the results of a block; the types Reduction and Result; and
// kept_offset, reduced_offset and result_offset(params, index), which give offsets in elements.
// Params: source, destination; results and reduced, which count elements.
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
    float partials[along][Config::across];
  };

  static void run(const typename Config::Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const int column = threadIdx.x % Config::across;
    const int row = threadIdx.x / Config::across;
    const i64 result = static_cast<i64>(blockIdx.x) * Config::across + column;
    pdl_wait();
    pdl_launch_dependents();

    float partial = Reduction::empty();
    if (result < params.results) {
      const auto* source = params.source + Config::kept_offset(params, result);
#pragma unroll 8
      for (i64 i = blockIdx.y * along + row; i < params.reduced; i += gridDim.y * along) {
        partial = Reduction::fold(partial, widen(source[Config::reduced_offset(params, i)]));
      }
    }
    for (int half = along / 2; half > 0; half /= 2) {
      if (row >= half && row < 2 * half) shared.partials[row][column] = partial;
      __syncthreads();
      if (row < half) partial = Reduction::fold(partial, shared.partials[row + half][column]);
    }
    if constexpr (is_same<Reduction, Mean>) partial = fast_divide(partial, params.reduced);
    if (row == 0 && result < params.results) {
      params.destination[Config::result_offset(params, result) + blockIdx.y] =
          narrow<typename Config::Result>(partial);
    }
  }
};

}  // namespace kiln
