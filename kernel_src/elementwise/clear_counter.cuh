// Zeroes a counter in the workspace, whose contents are arbitrary when a plan starts.
#pragma once

#include "ptx/thread.cuh"

namespace kiln {

template <class Config>
struct ClearCounter {
  static void run(const typename Config::Params& params) {
    admit_next_kernel();
    wait_for_previous_kernel();
    *params.counter = 0;
  }
};

}  // namespace kiln
