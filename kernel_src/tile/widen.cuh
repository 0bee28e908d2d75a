// Turns 8- and 4-bit elements into the pairs of 16-bit ones that tensor cores take. Nothing is rounded.
#pragma once

#include "ptx/convert.cuh"
#include "tile/layout.cuh"

namespace kiln {

template <class Element>
constexpr int bits_of = is_same<Element, e2m1> ? 4 : 8 * sizeof(Element);

// Ampere has no multiplication of bf16 pairs, but adding -0 changes nothing.
template <class Wide>
u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (is_same<Wide, f16>) {
    asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  }
  return product;
}

// An e2m1 that is moved into a wider type's fields is a fraction of its value, subnormals included. This
// pair, of 2^14 or 2^126, makes up for that.
template <class Wide>
constexpr u32 e2m1_factor = is_same<Wide, f16> ? 0x74007400 : 0x7e807e80;

constexpr u32 e2m1_fields_of_bf16 = 0x81c081c0;

// Moves the e2m1 at the bottom of each half into its fields. The other bits must be zeros.
template <class Wide>
u32 place_e2m1(u32 two) {
  if constexpr (is_same<Wide, f16>) return (two << 12 & 0x80008000) | (two << 9 & 0x0e000e00);
  // The two shifted copies do not overlap, so one multiplication makes both.
  return two * (1 << 12 | 1 << 6) & e2m1_fields_of_bf16;
}

// Moves a word's e2m1 into the fields of four pairs. Pair i gets elements i and i + 4.
template <class Wide>
void spread_e2m1(u32 word, u32 (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (is_same<Wide, f16>) {
      pairs[i] = place_e2m1<f16>(word >> 4 * i & 0x000f000f);
      pairs[i + 1] = place_e2m1<f16>(word >> (4 * i + 4) & 0x000f000f);
    } else {
      // Two elements take their places at once, the first of them four bits too low.
      u32 both;
      asm("lop3.b32 %0, 0x01dc01dc, %1, %2, 0xca;"  // each bit of the mask chooses between the others
          : "=r"(both)
          : "r"(i == 0 ? word << 2 : word >> 6), "r"(i == 0 ? word << 8 : word));
      pairs[i] = both << 4 & e2m1_fields_of_bf16;
      pairs[i + 1] = both & e2m1_fields_of_bf16;
    }
  }
}

// From two elements at the bottom of `two`, and zeros above them.
template <class Wide, class Stored>
u32 widen_pair(u32 two) {
  if constexpr (is_same<Stored, e2m1>) {
    return multiply_pairs<Wide>(place_e2m1<Wide>(two * (1 << 12 | 1) & 0x000f000f), e2m1_factor<Wide>);
  } else if constexpr (is_same<Wide, bf16>) {
    const u32 halves = widen_pair<f16, Stored>(two);
    return pack<bf16>(widen(f16{static_cast<u16>(halves)}), widen(f16{static_cast<u16>(halves >> 16)}));
  } else if constexpr (is_same<Stored, e5m2>) {
    return __byte_perm(two, 0, 0x1404);
  } else {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(two)));
    return pair;
#else
    // The fields give 2^-8 of the value. Only NaN's magnitude carries when 1 is added, and the carry makes
    // the factor NaN.
    const u32 high = __byte_perm(two, 0, 0x1404);
    const u32 magnitudes = high >> 1 & 0x3f803f80;
    const u32 carries = (magnitudes + 0x00800080) & 0x40004000;
    return multiply_pairs<f16>((high & 0x80008000) | magnitudes, 0x5c005c00 | carries >> 1 | carries >> 5);
#endif
  }
}

// Of 32 elements, pair `index` of every four: a lane's share of a row of two matrix instructions.
template <class Wide, class Stored>
void widen_own_pairs(const u32* words, int index, u32 (&pairs)[4]) {
  if constexpr (is_same<Stored, e2m1>) {
    const u32 bytes = 0x40 + 0x11 * index;
    const u32 word =
        __byte_perm(__byte_perm(words[0], words[1], bytes), __byte_perm(words[2], words[3], bytes), 0x5410);
    const u32 even = word & 0x0f0f0f0f;
    const u32 odd = word >> 4 & 0x0f0f0f0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A selector from 8 up repeats a byte's top bit, which is 0 here.
      u32 two;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(two) : "r"(even), "r"(odd), "r"(0x8480 + 0x0101 * i));
      pairs[i] = multiply_pairs<Wide>(place_e2m1<Wide>(two), e2m1_factor<Wide>);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] =
          widen_pair<Wide, Stored>(__byte_perm(words[2 * i], words[2 * i + 1], 0x10 + 0x22 * index) & 0xffff);
  }
}

// Where a main loop applies the scales of an operand's blocks along K.
enum class Scaling {
  none,
  elements,  // to the widened elements, where that is exact
  sums,      // to each block's own sum, as it is added to the total
};

// An operand, or Side, is declared as for example:
//
//   using Stored = e2m1;  using Element = bf16;  // in memory; as multiplied
//   static constexpr auto scaling = Scaling::elements;
//   static constexpr int block = 32;             // of K, for each scale
//   using Scale = e8m0;                          // unless the scaling is none
//   static Lookup scales(params, at);            // likewise
//
// A scale in the form that its Side applies: a pair of its elements, or a float's bits.
template <class Side, class Scale>
u32 prepare_scale(Scale scale) {
  if constexpr (Side::scaling == Scaling::sums) {
    return __float_as_uint(widen(scale));
  } else if constexpr (is_same<Scale, e8m0>) {
    return __byte_perm(__float_as_uint(widen(scale)), 0, 0x3232);
  } else {
    return widen_pair<typename Side::Element, Scale>(scale.bits * 0x0101);
  }
}

}  // namespace kiln
