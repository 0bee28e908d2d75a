// wgmma, Hopper's asynchronous warpgroup matrix instruction.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

// sum (64 x N) = a (64 x 32 bytes of K) * b, plus sum if `accumulate`. The instruction names every one of
// its N / 2 accumulators, which no template can spell, so the engine renders the shapes that a kernel uses:
//
//   template <bool TransposeA, bool TransposeB>
//   static void multiply(float (&sum)[N / 2], u64 a, u64 b, bool accumulate);   // both from shared memory
//   template <bool TransposeB>
//   static void multiply(float (&sum)[N / 2], const u32* a, u64 b, bool accumulate);  // a in four registers
//
// An operand is transposed (MN-major) if K is not its contiguous axis. Only 16-bit operands can be.
template <class Element, int N, class ElementB = Element>
struct Wgmma;

template <class Element>
constexpr int wgmma_k = 32 / sizeof(Element);

// Describes an operand in swizzled shared memory. Adding n to it moves it by 16 n bytes.
template <int SwizzleBytes>
u64 matrix_descriptor(u32 address, u32 box_bytes) {
  constexpr u64 mode = SwizzleBytes == 128 ? 1 : SwizzleBytes == 64 ? 2 : 3;
  constexpr u64 eight_rows = 8 * SwizzleBytes;
  return (address & 0x3ffff) >> 4 | (box_bytes >> 4) << 16 | (eight_rows >> 4) << 32 | mode << 62;
}

// The same as adding `steps`, but the compiler sees that the upper half never changes.
inline u64 moved_descriptor(u64 descriptor, u32 steps) {
  return descriptor >> 32 << 32 | static_cast<u32>(descriptor) + steps;
}

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma uses its registers after it has issued. This keeps their other uses
// on the right side of a fence or a wait.
inline void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void fence_operand(u64& value) { asm volatile("" : "+l"(value)::"memory"); }
template <class T>
void fence_operand(const T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

template <class T, int Count>
void fence_operand(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(values[i]);
}

}  // namespace kiln
