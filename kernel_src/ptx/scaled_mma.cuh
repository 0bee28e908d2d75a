// SM120's mma.sync with block scales, and its ldmatrix that transposes bytes. Fragments are as in
// ptx/mma.cuh.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

// Four e8m0 scales of 1. GeForce cards run FP8 at full rate only with scales.
constexpr u32 unit_scales = 0x7f7f7f7f;

// The scales of four blocks, of which an instruction takes 1, 2 or 4 from `byte` on. Lanes 0 and 1 of each
// four give those of A's upper and lower row, and lane `b_lane` those of B's column.
struct MmaScales {
  u32 a = unit_scales, b = unit_scales;
  u16 byte = 0, b_lane = 0;
};

#define KILN_SCALED_MMA(TypeA, TypeB, block, form, scale)                                                \
  if constexpr (is_same<A, TypeA> && is_same<B, TypeB> && Block == block)                                \
  asm("mma.sync.aligned." form ".f32." #TypeA "." #TypeB ".f32." scale                                   \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {%12, 0}, %11, {%12, %13};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second), "r"(scales.a),          \
        "r"(scales.b), "h"(scales.byte), "h"(scales.b_lane))
#define KILN_SCALED_FP8(TypeA, TypeB) \
  KILN_SCALED_MMA(TypeA, TypeB, 32, "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X", "ue8m0")

// Adds a * b to four floats. Blocks of 32 have e8m0 scales, and blocks of 16 e4m3 ones.
template <class A, class B, int Block = 32>
void scaled_mma(float* sum, const u32* a, u32 b_first, u32 b_second, const MmaScales& scales = {}) {
  KILN_SCALED_FP8(e4m3, e4m3);
  KILN_SCALED_FP8(e4m3, e5m2);
  KILN_SCALED_FP8(e5m2, e4m3);
  KILN_SCALED_FP8(e5m2, e5m2);
  KILN_SCALED_MMA(e2m1, e2m1, 32, "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X", "ue8m0");
  KILN_SCALED_MMA(e2m1, e2m1, 16, "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X", "ue4m3");
}
#undef KILN_SCALED_FP8
#undef KILN_SCALED_MMA

// Loads 32 rows of 16 bytes, whose addresses the lanes give, as two fragments of B whose K runs down the
// rows: registers 0 and 2 for the first 8 columns, and 1 and 3 for the others.
inline void ldmatrix_transposed_bytes(u32 address, u32 (&x)[4]) {
  asm volatile("ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

}  // namespace kiln
