// Joins attention over disjoint sets of keys, weighting each part's output by its sum of exponentials. A
// thread takes one strip of one row. Config::each_part(params, at, visit) calls visit(View of o, lse) for
// each part.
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

    float top = -1e30f;
    float total = 0;
    Strip<width> sum{};
    Config::each_part(params, at, [&](auto o, auto lse) {
      const Strip<width> strip = o.template load<width>(at.row, at.column);
      const float log2_sum = lse.template load<1>(at.row, 0)[0] * params.to_base_2;
      const float new_top = fmaxf(top, log2_sum);
      const float old_weight = fast_exp2(top - new_top);
      const float weight = fast_exp2(log2_sum - new_top);
      top = new_top;
      total = fmaf(total, old_weight, weight);
      // A part that saw no key counts for nothing, whatever its output holds.
#pragma unroll
      for (int i = 0; i < width; ++i) sum[i] = fmaf(sum[i], old_weight, weight == 0 ? 0 : weight * strip[i]);
    });

    if constexpr (Config::has_o) {
#pragma unroll
      for (int i = 0; i < width; ++i) sum[i] *= total == 0 ? 0 : fast_reciprocal(total);
      Config::o(params, at).store(at.row, at.column, sum);
    }
    if constexpr (Config::has_lse) {
      if (at.column == 0)
        Config::lse(params, at).store(at.row, 0, Strip<1>{(top + fast_log2(total)) * params.from_base_2});
    }
  }
};

}  // namespace kiln
