// Where a thread is, and how it waits for other threads, blocks and kernels.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

constexpr u32 full_mask = 0xffffffff;
constexpr int warpgroup_threads = 128;

inline int lane_index() { return threadIdx.x % 32; }

// For cold code: the read is volatile, so values derived from it are not hoisted into long-lived registers.
inline int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// Tells the compiler that a value is the same across the warp, so that what is computed from it can live in
// uniform registers, and branches on it are known not to diverge.
inline int uniform(int value) { return __shfl_sync(full_mask, value, 0); }

inline int warp_index() { return uniform(threadIdx.x / 32); }

// Named barriers. tile/named_barrier.cuh lists the ids.
inline void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
inline void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Programmatic dependent launch (PDL) lets a kernel start before the one before it ends. This returns once
// the previous kernel of the stream has finished and its writes are visible.
inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start its prologue once one thread of every block has called this.
inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#if __CUDA_ARCH__ >= 900
// True in one lane of a converged warp.
inline bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Waits for every thread of the block's cluster, and makes their writes visible.
template <int Blocks>
void cluster_sync() {
  if constexpr (Blocks == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

// The same, but it orders no memory, and so does not wait for stores to land.
template <int Blocks>
void cluster_sync_relaxed() {
  if constexpr (Blocks > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A whole warpgroup returns registers to the pool, or takes them from it.
template <int Registers>
void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
#endif

}  // namespace kiln
