// Conversions between f32 and the element types. All round to nearest even, and FP8 saturates.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

inline float widen(f32 x) { return x; }
inline float widen(i32 x) { return static_cast<float>(x); }
inline float widen(boolean x) { return x.bits != 0 ? 1.0f : 0.0f; }
inline float widen(bf16 x) { return __uint_as_float(static_cast<u32>(x.bits) << 16); }

inline float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// An e5m2 is the high byte of an f16.
inline float widen(e5m2 x) { return widen(f16{static_cast<u16>(x.bits << 8)}); }

// An e4m3 moved into an f16's fields is 2^-8 of its value, subnormals included.
inline float widen(e4m3 x) {
  const int magnitude = x.bits & 0x7f;
  const int half = magnitude == 0x7f ? 0x7fff : (x.bits & 0x80) << 8 | magnitude << 7;
  return widen(f16{static_cast<u16>(half)}) * 256.0f;
}

// 2^(bits - 127), of which the least is subnormal in f32. The greatest is NaN.
inline float widen(e8m0 x) {
  return __uint_as_float(x.bits << 23 | (x.bits == 0 || x.bits == 0xff ? 1 << 22 : 0));
}

// Moved into an f16's fields, it is 2^-14 of its value.
inline float widen(e2m1 x) {
  return widen(f16{static_cast<u16>((x.bits & 8) << 12 | (x.bits & 7) << 9)}) * 16384.0f;
}

#if __CUDA_ARCH__ >= 890
// Four e4m3 become two pairs of f16.
inline void widen_e4m3(u32 four, u32& low, u32& high) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(low), "=r"(high)
      : "r"(four));
}
#else
// What cvt.rn.satfinite does on later GPUs.
template <int MantissaBits, int Bias, int Largest>
u32 round_to_fp8(float x) {
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), Largest);
  const int exponent = max((__float_as_int(magnitude) >> 23) - 127, 1 - Bias);
  const int steps = __float2int_rn(magnitude * __int_as_float((127 + MantissaBits - exponent) << 23));
  return (__float_as_uint(x) >> 24 & 0x80) | (((exponent + Bias - 1) << MantissaBits) + steps);
}
#endif

// Two narrow elements in the low bits of a register, `low` at the lower address.
template <class Element>
u32 pack(float low, float high) {
  if constexpr (sizeof(Element) == 2) {
    u32 pair;
    if constexpr (is_same<Element, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  } else if constexpr (is_same<Element, boolean>) {
    return (low != 0 ? 1 : 0) | (high != 0 ? 0x100 : 0);
  } else if constexpr (is_same<Element, e8m0>) {
    // Only scales that are already powers of two are stored so.
    return (__float_as_uint(low) >> 23 & 0xff) | (__float_as_uint(high) >> 15 & 0xff00);
  } else {
#if __CUDA_ARCH__ < 890
    constexpr auto round = is_same<Element, e4m3> ? round_to_fp8<3, 7, 448> : round_to_fp8<2, 15, 57344>;
    return round(low) | round(high) << 8;
#else
    u16 pair;
    if constexpr (is_same<Element, e4m3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#endif
  }
}

template <class Element>
Element narrow(float x) {
  if constexpr (is_same<Element, f32>) {
    return x;
  } else if constexpr (is_same<Element, i32>) {
    // An f32 cannot hold every i32, so an integer result travels as bits.
    return __float_as_int(x);
  } else {
    return {static_cast<decltype(Element::bits)>(pack<Element>(x, 0))};
  }
}

}  // namespace kiln
