// Zeroes a part of the workspace, whose contents are arbitrary when a plan starts. A thread takes 16 bytes.
#pragma once

#include "ptx/global.cuh"
#include "ptx/thread.cuh"

namespace kiln {

template <class Config>
struct Clear {
  static void run(const typename Config::Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    const i64 first = 4 * (i64{blockIdx.x} * Config::threads + threadIdx.x);
    store_if(first < params.count, params.words + first, {0, 0, 0, 0});
  }
};

}  // namespace kiln
