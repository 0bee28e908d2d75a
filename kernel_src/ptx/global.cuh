// Accesses to global memory under a predicate, which keeps them whole and the warp together.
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

// Starts to copy 16 bytes to shared memory, or to fill them with zeros and read nothing.
inline void copy_or_zero(u32 destination, const void* source, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(copies ? 16 : 0)
               : "memory");
}

inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace kiln
