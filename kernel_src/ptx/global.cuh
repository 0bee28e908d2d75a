// Predicated accesses to global memory, which stay vectorised and do not diverge; and cp.async.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

inline void store_if(bool condition, void* address, const u32 (&x)[4]) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
                   int{condition}),
               "l"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

inline void store_if(bool condition, void* address, float x, float y) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(int{condition}),
      "l"(address), "f"(x), "f"(y));
}

inline void store_if(bool condition, void* address, float x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int{condition}),
               "l"(address), "f"(x));
}

inline void store_if(bool condition, void* address, e8m0 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u8 [%1], %2;}" ::"r"(int{condition}),
               "l"(address), "r"(u32{x.bits}));
}

// Loads 16 bytes that are read once, and so take no room in L1, or gives zeros.
inline void stream_or_zero(u32 (&x)[4], const void* address, bool loads) {
  x[0] = x[1] = x[2] = x[3] = 0;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])
      : "l"(address), "r"(int{loads})
      : "memory");
}

// L2 is coherent, so this is safe while an earlier kernel still writes the tensor. The address and the count
// are multiples of 16. Before Hopper, which introduced PDL, it does nothing.
inline void prefetch_bytes(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Starts to copy 16 bytes to shared memory, or to fill them with zeros and read nothing.
inline void cp_async_or_zero(u32 destination, const void* source, bool copies) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(destination),
      "l"(source), "r"(int{copies})
      : "memory");
}

// Starts to copy the first `valid` of Bytes bytes to shared memory, and to fill the rest with zeros. Both
// addresses are multiples of Bytes.
template <int Bytes = 16>
void cp_async_padded(u32 destination, const void* source, int valid) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source), "n"(Bytes),
                 "r"(valid)
                 : "memory");
  }
}

// Each float is added atomically. Four at a time need sm_90.
template <int Count>
void add_atomically(float* address, const float* x) {
  static_assert(Count == 1 || Count == 4);
  if constexpr (Count == 1) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(x[0]));
  } else {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x[0]), "f"(x[1]),
                 "f"(x[2]), "f"(x[3]));
  }
}

inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Commits this thread's copies since the last commit as one group, which may be empty.
inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest Pending groups of this thread. Others see the bytes after a barrier.
template <int Pending>
void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace kiln
