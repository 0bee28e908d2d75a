// Pointwise ops that no GEMM can take into its epilogue. Each thread computes one strip.
//
// Config: threads; width, the elements of a strip; across, the threads along a row; and batch_axes and
// Epilogue, as in tile/epilogue.cuh.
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
