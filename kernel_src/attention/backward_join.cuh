// Adds the splits of dK or dV that several blocks left for one KV head, in a fixed order. A thread takes one
// strip of one row. Config has extents(params), `across`, and the Views partial(params, at) and
// gradient(params, at).
#pragma once

#include "ptx/thread.cuh"
#include "tile/strips.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
struct BackwardJoin {
  static constexpr int width = 8;

  static void run(const typename Config::Params& params) {
    const auto at = thread_origin<Config, width>(Config::extents(params));
    pdl_launch_dependents();
    pdl_wait();

    Strip<width> sum{};
#pragma unroll 4
    for (int split = 0; split < params.splits; ++split) {
      const auto view = Config::partial(params, at).moved(split * params.split_stride);
      const Strip<width> strip = view.template load<width>(at.row, at.column);
#pragma unroll
      for (int i = 0; i < width; ++i) sum[i] += strip[i];
    }
    Config::gradient(params, at).store(at.row, at.column, sum);
  }
};

}  // namespace kiln
