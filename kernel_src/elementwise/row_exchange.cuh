// How the warps that share a row give each other their partial results, once in each pass.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"
#include "tile/layout.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// In a cluster they use st.async, since a cluster's barrier would also wait for each thread's stores to
// global memory. Two buffers alternate: no warp can be two exchanges ahead of another.
template <int Reductions, int Warps, int Blocks>
class RowExchange {
 public:
  struct alignas(16) Shared {
    Mbarrier landed[2];
    float partials[2][greater(Reductions * Warps, 1)];
  };

  explicit RowExchange(Shared& shared) : shared_(shared) {
#if __CUDA_ARCH__ >= 900
    if (Blocks > 1 && threadIdx.x == 0) {
      for (Mbarrier& barrier : shared.landed) barrier.init(1);
      fence_mbarrier_init();
    }
    cluster_sync_relaxed<Blocks>();
#endif
  }

  // Every lane has the warp's result.
  void send(int reduction, float partial) const {
    float& place = partials(reduction)[blockIdx.x % Blocks * (Warps / Blocks) + threadIdx.x / 32];
    if (lane_index() >= Blocks) return;
    if constexpr (Blocks == 1) {
      place = partial;
    } else {
      shared_.landed[round_ % 2].store_async(place, partial, lane_index());
    }
  }

  // Until every warp has sent so many.
  void wait(int reductions) const {
    if constexpr (Blocks == 1) {
      __syncthreads();
    } else {
      if (threadIdx.x == 0) shared_.landed[round_ % 2].arrive_expect_tx(4 * reductions * Warps);
      shared_.landed[round_ % 2].wait(round_ / 2 % 2);
    }
  }

  template <class Reduction>
  float fold(int reduction) const {
    constexpr int lanes = Warps <= 4 ? 1 : Warps <= 16 ? 4 : 32;
    const int lane = lane_index() % lanes;
    float partial = Reduction::empty();
#pragma unroll
    for (int first = 0; first < Warps; first += lanes) {
      if (first + lane < Warps) partial = Reduction::fold(partial, partials(reduction)[first + lane]);
    }
    return fold_lanes<Reduction, lanes>(partial);
  }

  void advance() { ++round_; }

 private:
  float* partials(int reduction) const { return shared_.partials[round_ % 2] + reduction * Warps; }

  Shared& shared_;
  u32 round_ = 0;
};

}  // namespace kiln
