// Reduces any axes of a strided tensor. blockIdx.y picks the part of the reduced elements that a block takes;
// where there are several parts, a second launch reduces those. A mean's parts are to be summed.
//
// Config: threads, shared_bytes; across, the results of a block; the type Reduction; kept_offset and
// reduced_offset(params, index), which give offsets in elements; and each_pair(params, result, visit), which
// calls visit(index, source, the result's address) for `pairs` tensors. blockIdx.z picks one.
// Params: results and reduced, which count elements.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/shared.cuh"
#include "tile/reduction.cuh"

namespace kiln {

template <class Config>
struct Reduce {
  using Reduction = typename Config::Reduction;
  static constexpr int along = Config::threads / Config::across;
  static constexpr int loads_in_flight = 8;

  struct Shared {
    float partials[along][Config::across];
  };

  static void run(const typename Config::Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const int column = threadIdx.x % Config::across;
    const int row = threadIdx.x / Config::across;
    const i64 result = static_cast<i64>(blockIdx.x) * Config::across + column;
    const auto with_own_pair = [&](auto visit) {
      Config::each_pair(params, result, [&](int index, const auto* source, auto* destination) {
        if (result < params.results && (Config::pairs == 1 || index == blockIdx.z))
          visit(source, destination);
      });
    };
    pdl_wait();
    pdl_launch_dependents();

    float partial = Reduction::empty();
    with_own_pair([&](const auto* source, auto*) {
      partial = fold_share(params, source + Config::kept_offset(params, result), blockIdx.y * along + row);
    });
    for (int half = along / 2; half > 0; half /= 2) {
      if (row >= half && row < 2 * half) shared.partials[row][column] = partial;
      __syncthreads();
      if (row < half) partial = Reduction::fold(partial, shared.partials[row + half][column]);
    }
    if constexpr (is_same<Reduction, Mean>) partial = fast_divide(partial, params.reduced);
    with_own_pair([&]<class Result>(const auto*, Result* destination) {
      if (row == 0) destination[blockIdx.y] = narrow<Result>(partial);
    });
  }

  // Unrolling alone would leave a short share to a loop that waits for each load in turn.
  static float fold_share(const typename Config::Params& params, const auto* source, i64 first) {
    const i64 step = gridDim.y * along;
    float partial = Reduction::empty();
#pragma unroll 1
    for (; first < params.reduced; first += loads_in_flight * step) {
      float terms[loads_in_flight];
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i)
        terms[i] = widen(source[Config::reduced_offset(params, min(first + i * step, params.reduced - 1))]);
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i) {
        if (first + i * step < params.reduced) partial = Reduction::fold(partial, terms[i]);
      }
    }
    return partial;
  }
};

}  // namespace kiln
