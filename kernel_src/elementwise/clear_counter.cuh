// Zeroes Params::counter, in the workspace, whose contents are arbitrary when a plan starts.
#pragma once

#include "ptx/thread.cuh"

namespace kiln {

template <class Config>
struct ClearCounter {
  static void run(const typename Config::Params& params) {
    pdl_launch_dependents();
    pdl_wait();
    *params.counter = 0;
  }
};

}  // namespace kiln
