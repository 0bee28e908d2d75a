// The integer and element types of device code, which includes no toolkit header.
#pragma once

namespace kiln {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

// Narrow floats are storage only. Arithmetic happens in f32.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

struct e8m0 {
  u8 bits;
};
// In memory, a byte holds two. As a value, the low four bits count.
struct e2m1 {
  u8 bits;
};

// Any byte but 0 is true. C++'s bool allows only 0 and 1.
struct boolean {
  u8 bits;
};

// A CUtensorMap, which only TMA reads.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool First, class A, class B>
struct Chooser {
  using Type = A;
};
template <class A, class B>
struct Chooser<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Choose = typename Chooser<First, A, B>::Type;

}  // namespace kiln
