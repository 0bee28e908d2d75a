// Integer arithmetic, logic, shifts and bit fields.
#include <algorithm>
#include <limits>

#include "test/simulator/instructions/lanewise.h"

namespace kiln::sim {
namespace {

__extension__ using i128 = __int128;
__extension__ using u128 = unsigned __int128;

i128 exact_value(const Type& type, u64 bits) {
  const u64 extended = type.extend(bits);
  return type.kind == Type::signed_integer ? i128{static_cast<i64>(extended)} : i128{extended};
}

// mul and mad.
Action multiply(Decoder& decoder, const Type& type, bool adds) {
  enum Half { low, high, wide };
  const int half = decoder.take_one_of({"lo", "hi", "wide"});
  if (half == low) {
    return with_word(type, [&]<class T>(T) {
      if (adds) return lanewise<T, T, T, T>(decoder, [](T a, T b, T c) { return a * b + c; });
      return lanewise<T, T, T>(decoder, std::multiplies());
    });
  }
  if (half == wide && type.bits == 32 && !adds) {
    if (type.kind == Type::signed_integer) return lanewise<i64, i32, i32>(decoder, std::multiplies<i64>());
    return lanewise<u64, u32, u32>(decoder, std::multiplies<u64>());
  }
  if (half < 0) decoder.unknown();
  const int shift = half == high ? type.bits : 0;
  return each_lane(
      decoder, {type, type, half == wide && type.bits == 32 ? type_of<u64>() : type}, [=](const Bits& x) {
        const u128 product =
            static_cast<u128>(exact_value(type, x[0])) * static_cast<u128>(exact_value(type, x[1]));
        return static_cast<u64>(product >> shift) + x[2];
      });
}

// Division by zero gives an unspecified value, and does not trap.
Action divide(Decoder& decoder, const Type& type, bool remainder) {
  return each_lane(decoder, {type, type}, [=](const Bits& x) {
    const u64 a = type.extend(x[0]), b = type.extend(x[1]);
    if (b == 0) return ~u64{0};
    if (type.kind != Type::signed_integer) return remainder ? a % b : a / b;
    if (b == ~u64{0}) return remainder ? 0 : -a;
    const auto dividend = static_cast<i64>(a), divisor = static_cast<i64>(b);
    return static_cast<u64>(remainder ? dividend % divisor : dividend / divisor);
  });
}

Action arithmetic(Decoder& decoder, const Type& type) {
  const std::string_view name = decoder.name();
  if (name == "mul" || name == "mad") return multiply(decoder, type, name == "mad");
  if (name == "div" || name == "rem") return divide(decoder, type, name == "rem");
  if (name == "abs") {
    return each_lane(decoder, {type},
                     [=](const Bits& x) { return sign_extend(x[0], type.bits) < 0 ? -x[0] : x[0]; });
  }
  if (name == "min" || name == "max" || name == "shr") {
    return with_integer(decoder, type, [&]<class T>(T) {
      if (name == "min") return lanewise<T, T, T>(decoder, [](T a, T b) { return a < b ? a : b; });
      if (name == "max") return lanewise<T, T, T>(decoder, [](T a, T b) { return a > b ? a : b; });
      // A shift by more than the width is clamped to it.
      return lanewise<T, T, u32>(decoder, [](T a, u32 b) {
        constexpr u32 last = sizeof(T) * 8 - 1;
        return b > last && std::is_unsigned_v<T> ? 0 : a >> (b < last ? b : last);
      });
    });
  }
  return with_word(type, [&]<class T>(T) {
    if (name == "add") return lanewise<T, T, T>(decoder, std::plus());
    if (name == "sub") return lanewise<T, T, T>(decoder, std::minus());
    if (name == "neg") return lanewise<T, T>(decoder, std::negate());
    if (name == "and") return lanewise<T, T, T>(decoder, std::bit_and());
    if (name == "or") return lanewise<T, T, T>(decoder, std::bit_or());
    if (name == "xor") return lanewise<T, T, T>(decoder, std::bit_xor());
    if (name == "not") return lanewise<T, T>(decoder, std::bit_not());
    if (name == "shl")
      return lanewise<T, T, u32>(decoder, [](T a, u32 b) { return b < sizeof(T) * 8 ? a << b : 0; });
    return Action();
  });
}

// Each bit of the table stands for one combination of bits of a, b and c.
u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// Each nibble of the selector picks a byte of b:a, or with its top bit that byte's sign.
u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u32 byte = ((selector & 4) != 0 ? b : a) >> (selector & 3) * 8 & 0xff;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xff : byte) << i * 8;
  }
  return result;
}

u64 extract_field(const Type& type, u64 value, int position, int length) {
  if (length == 0) return 0;
  const i128 field = exact_value(type, value) >> std::min(position, 64);
  if (type.kind == Type::signed_integer) return sign_extend(static_cast<u64>(field), std::min(length, 64));
  return low_bits(static_cast<u64>(field), length);
}

Action funnel_shift(Decoder& decoder) {
  const bool left = decoder.take_one_of({"l", "r"}) == 0,
             clamps = decoder.take_one_of({"clamp", "wrap"}) == 0;
  return lanewise<u32, u32, u32, u32>(decoder, [=](u32 low, u32 high, u32 count) {
    count = clamps ? std::min(count, 32U) : count % 32;
    const u64 both = u64{high} << 32 | low;
    return left ? both << count >> 32 : both >> count;
  });
}

Action bit_operation(Decoder& decoder, const Type& type) {
  const std::string_view name = decoder.name();
  const Type word = type_of<u32>();
  const auto unary = [&](auto function) {
    return each_lane(decoder, {type},
                     [=](const Bits& x) -> u64 { return function(low_bits(x[0], type.bits)); });
  };
  if (name == "lop3") {
    return lanewise<u32, u32, u32, u32, u32>(decoder, [](auto... x) { return look_up_bits(x...); });
  }
  if (name == "prmt")
    return lanewise<u32, u32, u32, u32>(decoder, [](auto... x) { return permute_bytes(x...); });
  if (name == "shf") return funnel_shift(decoder);
  if (name == "popc") return unary([](u64 a) { return std::popcount(a); });
  if (name == "clz") return unary([=](u64 a) { return type.bits - std::bit_width(a); });
  if (name == "brev") {
    return unary([=](u64 a) {
      u64 reversed = 0;
      for (int bit = 0; bit < type.bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  }
  if (name == "bfind") {
    return unary([=, as_shift = decoder.take("shiftamt")](u64 a) {
      const int top = static_cast<int>(std::bit_width(exact_value(type, a) < 0 ? ~type.extend(a) : a)) - 1;
      return as_shift && top >= 0 ? type.bits - 1 - top : top;
    });
  }
  if (name == "bfe") {
    return each_lane(decoder, {type, word, word}, [=](const Bits& x) {
      return extract_field(type, x[0], static_cast<u8>(x[1]), static_cast<u8>(x[2]));
    });
  }
  if (name == "bfi") {
    return each_lane(decoder, {type, type, word, word}, [](const Bits& x) {
      const int position = static_cast<u8>(x[2]);
      if (position >= 64) return x[1];
      const u64 field = low_bits(~u64{0}, static_cast<u8>(x[3])) << position;
      return (x[1] & ~field) | (x[0] << position & field);
    });
  }
  return {};
}

}  // namespace

bool decode_integer(Decoder& decoder) {
  const Type type = decoder.type();
  Action action = arithmetic(decoder, type);
  if (!action) action = bit_operation(decoder, type);
  if (!action) return false;
  decoder.emit(std::move(action));
  return true;
}

}  // namespace kiln::sim
