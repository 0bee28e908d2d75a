// tcgen05: SM100's asynchronous tensor cores, and the tensor memory that holds their accumulators.
//
// Tensor memory is 128 lanes by 512 columns of 32 bits. Warp w reaches only the 32 lanes from 32 * (w % 4).
// `Blocks` is 1, or 2 for a CTA pair, and is the same throughout a kernel.
#pragma once

#include "ptx/mbarrier.cuh"

namespace kiln {

constexpr u32 tensor_address(int lane, int column) { return lane << 16 | column; }

#define KILN_IN_GROUP(before, after, ...)                                                         \
  if constexpr (Blocks == 1) asm volatile(before ".cta_group::1" after ::__VA_ARGS__ : "memory"); \
  if constexpr (Blocks == 2) asm volatile(before ".cta_group::2" after ::__VA_ARGS__ : "memory")

// A whole warp of each block calls these. The address arrives in shared memory.
template <int Blocks>
void tensor_allocate(u32& address, int columns) {
  KILN_IN_GROUP("tcgen05.alloc", ".sync.aligned.shared::cta.b32 [%0], %1;", "r"(shared_address(&address)),
                "r"(columns));
  KILN_IN_GROUP("tcgen05.relinquish_alloc_permit", ".sync.aligned;", );
}

template <int Blocks>
void tensor_free(u32 address, int columns) {
  KILN_IN_GROUP("tcgen05.dealloc", ".sync.aligned.b32 %0, %1;", "r"(address), "r"(columns));
}

// Barriers order tcgen05 operations only between these two fences.
inline void tensor_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
inline void tensor_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// Arrives on the barrier of each block, once this thread's MMAs and copies so far are complete.
template <int Blocks>
void tensor_commit(Mbarrier& barrier) {
  if constexpr (Blocks == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address())
        : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], "
        "%1;" ::"r"(barrier.address()),
        "h"(u16{0b11})
        : "memory");
  }
}

// tcgen05 takes wgmma's descriptor of an operand in shared memory, with a version bit.
constexpr u64 tensor_descriptor(u64 wgmma_descriptor) { return wgmma_descriptor | u64{1} << 46; }

// Copies a chunk of gemm/scale_chunks.cuh to four columns.
template <int Blocks>
void tensor_copy_scales(u32 destination, u32 chunk) {
  constexpr u64 eight_rows = 8 * 16;
  KILN_IN_GROUP("tcgen05.cp", ".32x128b.warpx4 [%0], %1;", "r"(destination),
                "l"(tensor_descriptor((chunk & 0x3ffff) >> 4 | (eight_rows >> 4) << 32)));
}

// d (128 rows in each block, by N) = a * b, plus d if `accumulate`; 32 bytes of K deep. One thread issues it.
// An operand is transposed (MN-major) if K is not its contiguous axis. ScaleBlock is 0 without block scales.
template <int Blocks, int N, class A, class B, bool TransposeA, bool TransposeB, int ScaleBlock = 0>
class TensorMma {
 public:
#define KILN_PRODUCT(kind, operands, ...)                           \
  KILN_IN_GROUP("{.reg .pred p; setp.ne.b32 p, %0, 0; tcgen05.mma", \
                ".kind::" kind " [%1], " operands ", p;}", "r"(int{accumulate}), "r"(d), __VA_ARGS__)

  static void multiply(u32 d, u64 a, u64 b, bool accumulate) {
    if constexpr (sizeof(A) == 2) {
      KILN_PRODUCT("f16", "%2, %3, %4", "l"(a), "l"(b), "r"(shape | f32_sums));
    } else {
      KILN_PRODUCT("f8f6f4", "%2, %3, %4", "l"(a), "l"(b), "r"(shape | f32_sums));
    }
  }

  // A row of `a` is a lane of tensor memory, in eight columns.
  static void multiply_from_tensor(u32 d, u32 a, u64 b, bool accumulate) {
    static_assert(sizeof(A) == 2 && !TransposeA);
    KILN_PRODUCT("f16", "[%2], %3, %4", "r"(a), "l"(b), "r"(shape | f32_sums));
  }

  // It takes its scales from byte `first_scale` on, of each cell.
  static void multiply_scaled(u32 d, u64 a, u64 b, u32 a_scales, u32 b_scales, int first_scale,
                              bool accumulate) {
    const u32 descriptor =
        shape | first_scale << 4 | first_scale << 29 | (ScaleBlock == 32 ? e8m0_scales : 0);
#define KILN_SCALED_PRODUCT(kind) \
  KILN_PRODUCT(kind, "%2, %3, %4, [%5], [%6]", "l"(a), "l"(b), "r"(descriptor), "r"(a_scales), "r"(b_scales))
    if constexpr (!is_same<A, e2m1>) {
      KILN_SCALED_PRODUCT("mxf8f6f4.block_scale.block32");
    } else if constexpr (ScaleBlock == 32) {
      KILN_SCALED_PRODUCT("mxf4.block_scale.block32");
    } else {
      KILN_SCALED_PRODUCT("mxf4nvf4.block_scale.block16");
    }
  }
#undef KILN_SCALED_PRODUCT
#undef KILN_PRODUCT

 private:
  // The instruction descriptor.
  template <class Element>
  static constexpr u32 type_code = is_same<Element, f16> || is_same<Element, e4m3> ? 0 : 1;
  static constexpr u32 shape = type_code<A> << 7 | type_code<B> << 10 | u32{TransposeA} << 15 |
                               u32{TransposeB} << 16 | N / 8 << 17 | 128 * Blocks / 16 << 24;
  static constexpr u32 f32_sums = 1 << 4, e8m0_scales = 1 << 23;
};
#undef KILN_IN_GROUP

// A whole warp loads and stores, and waits before it hands the columns on.
inline void tensor_wait_for_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
inline void tensor_wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

#define KILN_FOUR(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])
#define KILN_SIXTEEN(kind, x, i) \
  KILN_FOUR(kind, x, i), KILN_FOUR(kind, x, i + 4), KILN_FOUR(kind, x, i + 8), KILN_FOUR(kind, x, i + 12)
#define KILN_OPERANDS "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}"

// 16 lanes by 2 * Count columns, as the fragment of tile/layout.cuh.
template <int Count>
void tensor_load(u32 address, float (&x)[Count]) {
  static_assert(Count % 16 == 0);
#pragma unroll
  for (int i = 0; i < Count; i += 16) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 " KILN_OPERANDS ", [%16];"
                 : KILN_SIXTEEN("=f", x, i)
                 : "r"(address + 2 * i)
                 : "memory");
  }
}

inline void tensor_store(u32 address, const float (&x)[16]) {
  asm volatile("tcgen05.st.sync.aligned.16x256b.x4.b32 [%16], " KILN_OPERANDS ";" ::KILN_SIXTEEN("f", x, 0),
               "r"(address)
               : "memory");
}

// Such a fragment in pairs of 16-bit elements, a pair to a column: the A of an MMA.
template <int Count>
void tensor_store_pairs(u32 address, const u32 (&pairs)[Count]) {
  static_assert(Count % 8 == 0);
#pragma unroll
  for (int i = 0; i < Count; i += 8) {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%8], {%0, %1, %2, %3, %4, %5, %6, %7};" ::KILN_FOUR(
                     "r", pairs, i),
                 KILN_FOUR("r", pairs, i + 4), "r"(address + 2 * i)
                 : "memory");
  }
}
#undef KILN_OPERANDS
#undef KILN_SIXTEEN
#undef KILN_FOUR

}  // namespace kiln
