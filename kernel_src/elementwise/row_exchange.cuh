// How the warps that share a row give each other their partial results, once in each pass.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"
#include "tile/layout.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// In a cluster they use st.async, since a cluster's barrier would also wait for each thread's stores to
// global memory. Two buffers alternate: no warp can be two exchanges ahead of another.
template <class Config>
class RowExchange {
  static constexpr int blocks = Config::cluster, warps = blocks * Config::threads / 32;
  static constexpr int row_warps = greater(blocks * Config::across / 32, 1);

 public:
  struct alignas(16) Shared {
    Mbarrier landed[2];
    float partials[2][greater(Config::row_reductions * warps, 1)];
  };

  explicit RowExchange(Shared& shared) : shared_(shared) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1 && threadIdx.x == 0) {
      for (Mbarrier& barrier : shared.landed) barrier.init(1);
      fence_mbarrier_init();
    }
    cluster_sync_relaxed<blocks>();
#endif
  }

  // Every lane has the warp's result.
  void send(int reduction, float partial) const {
    float& place = partials(reduction)[blockIdx.x % blocks * (warps / blocks) + threadIdx.x / 32];
    if (lane_index() >= blocks) return;
    if constexpr (blocks == 1) {
      place = partial;
    } else {
      shared_.landed[round_ % 2].store_async(place, partial, lane_index());
    }
  }

  // Until every warp has sent so many.
  void wait(int reductions) const {
    if constexpr (blocks == 1) {
      __syncthreads();
    } else {
      if (threadIdx.x == 0) shared_.landed[round_ % 2].arrive_expect_tx(4 * reductions * warps);
      shared_.landed[round_ % 2].wait(round_ / 2 % 2);
    }
  }

  template <class Reduction>
  float fold(int reduction) const {
    constexpr int lanes = row_warps <= 4 ? 1 : row_warps <= 16 ? 4 : 32;
    const int lane = lane_index() % lanes;
    const float* of_row = partials(reduction) + threadIdx.x / Config::across * row_warps;
    float partial = Reduction::empty();
#pragma unroll
    for (int first = 0; first < row_warps; first += lanes) {
      if (first + lane < row_warps) partial = Reduction::fold(partial, of_row[first + lane]);
    }
    return fold_lanes<Reduction, lanes>(partial);
  }

  void advance() { ++round_; }

 private:
  float* partials(int reduction) const { return shared_.partials[round_ % 2] + reduction * warps; }

  Shared& shared_;
  u32 round_ = 0;
};

}  // namespace kiln
