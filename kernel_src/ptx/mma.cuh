// mma.sync, the warp-wide matrix instruction of every GPU from Ampere on, and ldmatrix, which feeds it.
//
// Lane l holds parts of the rows l / 4 (upper) and l / 4 + 8 (lower). An operand's register has four bytes of
// K, from byte 4 * (l % 4) of the first or the second 16:
//
//   a (16 rows):    upper first, lower first, upper second, lower second
//   b (8 columns):  first, second; of column l / 4
//   sum (16 x 8):   upper, upper, lower, lower; of columns 2 * (l % 4) and the next
#pragma once

#include "ptx/types.cuh"

namespace kiln {

template <class Element>
constexpr int mma_k = 32 / sizeof(Element);

#define KILN_MMA(TypeA, TypeB, shape)                                        \
  if constexpr (is_same<A, TypeA> && is_same<B, TypeB>)                      \
  asm("mma.sync.aligned." shape ".row.col.f32." #TypeA "." #TypeB            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second))

// Adds a * b to four floats. The two FP8 types, which need sm_89, may be mixed. f32 is truncated to TF32.
template <class A, class B = A>
void mma(float* sum, const u32* a, u32 b_first, u32 b_second) {
  static_assert(is_same<A, B> || (sizeof(A) == 1 && sizeof(B) == 1));
  using tf32 = f32;
  KILN_MMA(tf32, tf32, "m16n8k8");
  KILN_MMA(f16, f16, "m16n8k16");
  KILN_MMA(bf16, bf16, "m16n8k16");
  KILN_MMA(e4m3, e4m3, "m16n8k32");
  KILN_MMA(e4m3, e5m2, "m16n8k32");
  KILN_MMA(e5m2, e4m3, "m16n8k32");
  KILN_MMA(e5m2, e5m2, "m16n8k32");
}
#undef KILN_MMA

// The same for 16 columns, and so eight floats.
template <class Element>
void mma_pair(float* sum, const u32* a, const u32 (&b)[4]) {
  mma<Element>(sum, a, b[0], b[1]);
  mma<Element>(sum + 4, a, b[2], b[3]);
}

// Loads four matrices of 8 rows of 16 bytes from shared memory, one to a register. Lane i gives the address
// of row i % 8 of matrix i / 8, and gets the 16-bit elements 2 * (i % 4) and the next of row i / 4; or, if
// Transposed, element i / 4 of rows 2 * (i % 4) and the next.
template <bool Transposed = false>
void ldmatrix(u32 address, u32 (&x)[4]) {
#define KILN_LDMATRIX(form)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (Transposed) {
    KILN_LDMATRIX(".trans");
  } else {
    KILN_LDMATRIX("");
  }
#undef KILN_LDMATRIX
}

}  // namespace kiln
