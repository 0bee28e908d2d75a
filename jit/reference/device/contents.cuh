// Tasks that fill tensors, and that inspect them after a kernel has run.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

// Bytes of 0xff are a NaN in every floating format that has one, and not the NaN that GPUs compute.
constexpr u8 poison_byte = 0xff;

// Copies between arrays of one shape. They have the same format, or one of them holds Bounded.
struct Copy {
  static constexpr const char* name = "Copy";

  Array from, to;

  void operator()(i64 index) const {
    const i64 source = from.offset(index), place = to.offset(index);
    if (to.format.kind == Format::bounded) return to.store(place, from.load(source));
    const bool same = from.format.kind != Format::bounded;
    to.set_bits(place, same ? from.bits(source) : to.format.encode(from.load(source).value));
  }
};

// Fills a dense array with values of mean 0 and variance 1, each the sum of four uniform ones, or with scales
// from about 1/6 to 6.
struct Randomize {
  static constexpr const char* name = "Randomize";

  u64 seed;
  Array array;
  bool as_scales = false;

  void operator()(i64 index) const {
    // SplitMix64, whose state at any index is a product away.
    u64 bits = seed + static_cast<u64>(index) * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
    int sum = -2 * 0xffff;
    for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int>(bits >> shift & 0xffff);
    constexpr double root_three = 1.7320508075688772;
    const double normal = sum * (root_three / 0x10000);
    // Twice the deviation reaches all the values of e2m1.
    const double value = as_scales ? exp(normal / 2) : array.format.bits == 4 ? 2 * normal : normal;
    const bool is_boolean = array.format.kind == Format::integer && array.format.bits == 8;
    array.set_bits(index, array.format.encode(is_boolean ? value > 0 : value));
  }
};

// Puts NaN in the slots of a dense array that are not in use.
struct PoisonSlots {
  static constexpr const char* name = "PoisonSlots";

  const u8* used;
  i64 slots;  // after which they start again
  i64 slot_elements;
  Array array;

  void operator()(i64 index) const {
    if (used[index / slot_elements % slots] == 0) array.set_bits(index, ~u32{0});
  }
};

struct Finding {
  static constexpr u64 none = ~u64{0};

  u64 first_fault = none;
  u64 worst = 0;  // the bits of the largest misfit: doubles that are not negative order as their bits do
};

// Holds stored elements against the reference's, or, if `expected` has their format, against its bits.
struct Compare {
  static constexpr const char* name = "Compare";

  Array stored, expected;
  Finding* finding;

  void operator()(i64 index) const {
    bool fits = false;
    if (expected.format.kind == Format::bounded) {
      const double fraction = misfit(stored[index].value, expected[index], stored.format);
      atomic_max(&finding->worst, bit_cast<u64>(fraction));
      fits = fraction <= 1;
    } else {
      fits = stored.bits(stored.offset(index)) == expected.bits(expected.offset(index));
    }
    if (!fits) atomic_min(&finding->first_fault, index);
  }
};

// The bits of two doubles, as in a Finding.
struct Spread {
  u64 gap = 0;
  u64 magnitude = 0;
};

// Finds the largest gap between two arrays of one shape, and the second's largest finite magnitude. A NaN is
// infinitely far from everything.
struct Differ {
  static constexpr const char* name = "Differ";

  Array first, second;
  Spread* spread;

  void operator()(i64 index) const {
    constexpr u64 infinite = u64{0x7ff} << 52;
    const double a = first[index].value, b = second[index].value;
    if (a != b) atomic_max(&spread->gap, bit_cast<u64>(fabs(a - b)));
    if (bit_cast<u64>(fabs(b)) < infinite) atomic_max(&spread->magnitude, bit_cast<u64>(fabs(b)));
  }
};

// Finds the first byte that is not poison. Called for each word.
struct FindWrite {
  static constexpr const char* name = "FindWrite";

  const u64* words;
  Finding* finding;

  void operator()(i64 index) const {
    u64 changed = ~words[index];
    if (changed == 0) return;
    u64 byte = index * sizeof(u64);
    for (; (changed & 0xff) == 0; changed >>= 8) ++byte;
    atomic_min(&finding->first_fault, byte);
  }
};

}  // namespace kiln::reference
