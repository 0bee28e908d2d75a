// Combines attention over disjoint sets of keys by their LSEs, as after split-KV. A thread takes one strip of
// one row. Config has extents(params), `across`, has_o and has_lse, the Views o(params, at) and lse(params,
// at), and each_split(params, at, visit), which calls visit(View of O, View of the LSE).
#pragma once

#include "ptx/math.cuh"
#include "ptx/thread.cuh"
#include "tile/strips.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
struct Merge {
  static constexpr int width = 4;

  static void run(const typename Config::Params& params) {
    const auto at = thread_origin<Config, width>(Config::extents(params));
    pdl_launch_dependents();
    pdl_wait();

    float row_max = lowest_finite;
    float row_sum = 0;
    Strip<width> sum{};
    Config::each_split(params, at, [&](auto o, auto lse_view) {
      const Strip<width> strip = o.template load<width>(at.row, at.column);
      const float lse = lse_view.template load<1>(at.row, 0)[0];
      const float new_max = fmaxf(row_max, lse);
      const float rescale = fast_exp2((row_max - new_max) * params.to_base_2);
      const float weight = fast_exp2((lse - new_max) * params.to_base_2);
      row_max = new_max;
      row_sum = fmaf(row_sum, rescale, weight);
      // A split that saw no key counts for nothing, whatever its O holds.
#pragma unroll
      for (int i = 0; i < width; ++i) sum[i] = fmaf(sum[i], rescale, weight == 0 ? 0 : weight * strip[i]);
    });

    if constexpr (Config::has_o) {
#pragma unroll
      for (int i = 0; i < width; ++i) sum[i] *= row_sum == 0 ? 0 : fast_reciprocal(row_sum);
      Config::o(params, at).store(at.row, at.column, sum);
    }
    if constexpr (Config::has_lse) {
      const float lse = fmaf(fast_log2(row_sum), params.from_base_2, row_max * params.lse_unit);
      if (at.column == 0) Config::lse(params, at).store(at.row, 0, Strip<1>{lse});
    }
  }
};

}  // namespace kiln
