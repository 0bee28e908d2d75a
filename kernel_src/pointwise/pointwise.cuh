// Pointwise ops that no product can take into its epilogue. Each thread computes one strip.
#pragma once

#include "ptx/thread.cuh"
#include "tile/epilogue.cuh"

namespace kiln {

template <class Config>
struct Pointwise {
  static void run(const typename Config::Params& params) {
    using Epilogue = typename Config::Epilogue;
    using Schedule =
        TileSchedule<Config::threads / Config::across, Config::across * Config::width, Config::batch_axes>;
    const auto at = Schedule(Epilogue::extents(params), 1)[blockIdx.x].moved(
        threadIdx.x / Config::across, threadIdx.x % Config::across * Config::width);
    wait_for_previous_kernel();
    admit_next_kernel();
    Finisher<Config>(params).template store<Config::width>(at, {});
  }
};

}  // namespace kiln
