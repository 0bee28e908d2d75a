// All that differs between the reference on the CPU and on the GPU. The rest of this folder runs on both.
//
// A task is a struct with a `name` and a call operator that takes an index. A plain task is called once for
// each element. A task with a `Shared` type is called once for each block, and steps the block's threads
// together with each_thread().
#pragma once

#ifndef __CUDACC_RTC__
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>
#endif

namespace kiln::reference {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int block_threads = 256;

template <class Task>
concept BlockTask = requires {
  typename Task::Shared;
};

// A kernel's parameter: the task, for the indices from 0 to count - 1.
template <class Task>
struct Job {
  Task task;
  i64 count;
};

#ifdef __CUDACC_RTC__

// A loop with a heavy body stays rolled, to compile quickly. One that indexes registers must be unrolled.
#define KILN_NOT_INLINED __noinline__
#define KILN_ROLLED _Pragma("unroll 1")
#define KILN_UNROLLED _Pragma("unroll")

template <class T>
struct PerThread {
  T& operator[](int) { return mine; }
  T mine{};
};

template <class Step>
__forceinline__ void each_thread(Step step) {
  step(static_cast<int>(threadIdx.x));
  __syncthreads();
}

// Most calls change nothing, and the plain read spares them the atomic.
inline void atomic_max(u64* place, u64 value) {
  if (value > *static_cast<volatile u64*>(place)) atomicMax(place, value);
}
inline void atomic_min(u64* place, u64 value) {
  if (value < *static_cast<volatile u64*>(place)) atomicMin(place, value);
}

// Another thread may be writing the other half of the byte.
inline void set_nibble(u8* byte, int shift, u32 nibble) {
  const u64 address = reinterpret_cast<u64>(byte);
  u32* word = reinterpret_cast<u32*>(address & ~u64{3});
  shift += static_cast<int>(address % 4) * 8;
  atomicAnd(word, ~(0xfu << shift));
  atomicOr(word, nibble << shift);
}

template <class Task>
__forceinline__ void run_job(const Job<Task>& job) {
  if constexpr (BlockTask<Task>) {
    extern __shared__ __align__(16) u8 shared[];
    for (i64 block = blockIdx.x; block < job.count; block += gridDim.x) {
      job.task(block, *reinterpret_cast<typename Task::Shared*>(shared));
    }
  } else {
    const i64 threads = i64{gridDim.x} * block_threads;
    for (i64 index = i64{blockIdx.x} * block_threads + threadIdx.x; index < job.count; index += threads) {
      job.task(index);
    }
  }
}

#else

#define KILN_NOT_INLINED
#define KILN_ROLLED
#define KILN_UNROLLED

using std::cos, std::sin, std::log, std::log1p, std::memcpy, std::rint, std::sqrt, std::tanh;
using std::floor, std::erf, std::exp, std::expm1, std::fabs, std::fmax, std::fmin, std::isfinite, std::isinf,
    std::isnan;

template <class T>
struct PerThread {
  T& operator[](int thread) { return all[thread]; }
  std::vector<T> all = std::vector<T>(block_threads);
};

template <class Step>
void each_thread(Step step) {
  for (int thread = 0; thread < block_threads; ++thread) step(thread);
}

inline void atomic_max(u64* place, u64 value) { *place = std::max(*place, value); }
inline void atomic_min(u64* place, u64 value) { *place = std::min(*place, value); }
inline void set_nibble(u8* byte, int shift, u32 nibble) {
  *byte = static_cast<u8>((*byte & ~(0xf << shift)) | nibble << shift);
}

template <class Task>
void run_job(const Job<Task>& job) {
  if constexpr (BlockTask<Task>) {
    const auto shared = std::make_unique<typename Task::Shared>();
    // A GPU's shared memory starts as junk too.
    std::memset(shared.get(), 0xff, sizeof(*shared));
    for (i64 block = 0; block < job.count; ++block) job.task(block, *shared);
  } else {
    for (i64 index = 0; index < job.count; ++index) job.task(index);
  }
}

#endif

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

inline double infinity() { return bit_cast<double>(u64{0x7ff} << 52); }
inline double not_a_number() { return bit_cast<double>(u64{0xfff} << 51); }

constexpr i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 larger(i64 a, i64 b) { return a > b ? a : b; }

}  // namespace kiln::reference
