// Pointwise ops that no product can take into its epilogue. Each thread computes one strip.
#pragma once

#include "ptx/thread.cuh"
#include "tile/epilogue.cuh"
#include "tile/strips.cuh"

namespace kiln {

template <class Config>
struct Pointwise {
  static void run(const typename Config::Params& params) {
    const auto at = thread_origin<Config, Config::width>(Config::Epilogue::extents(params));
    pdl_wait();
    pdl_launch_dependents();
    ThreadEpilogue<Config>(params).template store<Config::width>(at, {});
  }
};

}  // namespace kiln
