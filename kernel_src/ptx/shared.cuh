// Shared memory: the block's own, and that of the other blocks of its cluster.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

extern __shared__ __align__(1024) u8 dynamic_shared[];

// The engine asks for Bytes at launch. Asking for more than the kernel uses would otherwise go unnoticed.
template <class Storage, int Bytes>
Storage& shared_storage() {
  static_assert(sizeof(Storage) == Bytes, "the engine and the kernel disagree on shared memory");
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

inline u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// The low Bytes of a register.
template <int Bytes>
void store_shared_low(u32 address, u16 x) {
  static_assert(Bytes == 1 || Bytes == 2);
  if constexpr (Bytes == 1) asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "h"(x) : "memory");
  if constexpr (Bytes == 2) asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(x) : "memory");
}

inline void store_shared(u32 address, u32 x) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(x) : "memory");
}

inline void store_shared(u32 address, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(x), "f"(y) : "memory");
}

inline void store_shared(u32 address, float x, float y, float z, float w) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(x), "f"(y), "f"(z), "f"(w)
               : "memory");
}

inline void store_shared(u32 address, const u32 (&x)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]),
               "r"(x[3])
               : "memory");
}

inline u32 load_shared(u32 address) {
  u32 x;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
  return x;
}

inline void load_shared(u32 address, u32 (&x)[4]) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
inline u32 map_to_rank(u32 address, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

#if __CUDA_ARCH__ >= 900
// Stores four 8x8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
inline void stmatrix(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

// The same, but the rows in memory are the matrices' columns.
inline void stmatrix_transposed(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// Orders this thread's accesses to shared memory with the async proxy: TMA and wgmma.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void load_from_cluster(u32 address, float (&x)[4]) {
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "r"(address));
}
#endif

}  // namespace kiln
