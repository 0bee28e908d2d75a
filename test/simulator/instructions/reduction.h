// The operations that atom, red, redux and cp.reduce.async.bulk share.
#pragma once

#include <cmath>

#include "test/simulator/decoder.h"

namespace kiln::sim {

struct Reduction {
  enum Operation { add, min, max, bit_and, bit_or, bit_xor };

  // Takes the operation's modifier.
  Reduction(Decoder& decoder, const Type& of) : type(of) {
    const int index = decoder.take_one_of({"add", "min", "max", "and", "or", "xor"});
    if (index < 0) decoder.unknown();
    operation = static_cast<Operation>(index);
    decoder.ignore({"noftz"});
  }

  u64 operator()(u64 old, u64 operand) const {
    if (type.is_float()) return of_floats(old, operand);
    const u64 a = type.extend(old), b = type.extend(operand);
    const bool is_less =
        type.kind == Type::signed_integer ? static_cast<i64>(a) < static_cast<i64>(b) : a < b;
    switch (operation) {
      case add: return a + b;
      case min: return is_less ? a : b;
      case max: return is_less ? b : a;
      case bit_and: return a & b;
      case bit_or: return a | b;
      case bit_xor: break;
    }
    return a ^ b;
  }

  u64 of_floats(u64 old, u64 operand) const {
    u64 packed = 0;
    for (int shift = 0; shift < type.total_bits(); shift += type.bits) {
      const double a = type.decode(old >> shift), b = type.decode(operand >> shift);
      packed |= type.encode(operation == add   ? a + b
                            : operation == min ? std::fmin(a, b)
                                               : std::fmax(a, b))
                << shift;
    }
    return packed;
  }

  Type type;
  Operation operation = add;
};

}  // namespace kiln::sim
