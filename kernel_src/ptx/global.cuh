// Stores to global memory under a predicate, which keeps them whole and the warp together.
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

}  // namespace kiln
