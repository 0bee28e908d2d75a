// Element formats, described by numbers so that one routine decodes, rounds and encodes them all.
#pragma once

#include "jit/reference/device/platform.cuh"

namespace kiln::reference {

// For exponents from -1022 to 1023.
inline double power_of_two(int exponent) { return bit_cast<double>(static_cast<u64>(exponent + 1023) << 52); }

struct Format {
  // An exponent format has only powers of two, and an integer format of 8 bits is a boolean.
  enum Kind { floating, exponent, integer, bounded };

  Kind kind;
  int bits;
  // The rest describe a floating format.
  int mantissa_bits;
  int bias;
  double largest;
  bool saturates;

  i64 bytes_for(i64 elements) const { return (elements * bits + 7) / 8; }

  // The distance between neighbouring values around x.
  double spacing(double x) const {
    const int power = static_cast<int>(bit_cast<u64>(fabs(x)) >> 52) - 1023;
    return power_of_two(static_cast<int>(larger(power, 1 - bias)) - mantissa_bits);
  }

  // The most that rounding changes a normal number, relative to it.
  double roundoff() const { return power_of_two(-mantissa_bits - 1); }

  double saturate(double x) const {
    if (saturates && fabs(x) > largest) return x < 0 ? -largest : largest;
    return x;
  }

  // To nearest even.
  double round(double x) const {
    const double step = spacing(x);
    const double rounded = saturate(rint(x / step) * step);
    return fabs(rounded) > largest ? rounded * infinity() : rounded;
  }

  // Exponent and mantissa, moved into a double's fields, differ from the value only by the two biases.
  double decode(u32 code) const {
    if (kind == integer) return bits == 8 ? code != 0 : static_cast<int>(code);
    if (kind == exponent) return code == 0xff ? not_a_number() : power_of_two(static_cast<int>(code) - bias);
    const u64 fields = code & (sign_bit() - 1);
    double magnitude = bit_cast<double>(fields << (52 - mantissa_bits)) * power_of_two(1023 - bias);
    if (magnitude > largest) magnitude = (code & mantissa_mask()) == 0 ? infinity() : not_a_number();
    return (code & sign_bit()) != 0 ? -magnitude : magnitude;
  }

  u32 encode(double x) const {
    if (kind == integer) return bits == 8 ? x != 0 : static_cast<u32>(static_cast<int>(x));
    if (kind == exponent) {
      const i64 power = static_cast<i64>(bit_cast<u64>(fabs(x)) >> 52) - 1023;
      return static_cast<u32>(smaller(larger(power + bias, 0), 0xff));
    }
    if (isnan(x)) return sign_bit() - 1;
    const double magnitude = fabs(round(x));
    const u32 sign = bit_cast<i64>(x) < 0 ? sign_bit() : 0;
    if (isinf(magnitude)) return sign | (sign_bit() - 1 - mantissa_mask());
    const u64 fields = bit_cast<u64>(magnitude * power_of_two(bias - 1023));
    return sign | static_cast<u32>(fields >> (52 - mantissa_bits));
  }

  u32 sign_bit() const { return u32{1} << (bits - 1); }
  u32 mantissa_mask() const { return (u32{1} << mantissa_bits) - 1; }
};

}  // namespace kiln::reference
