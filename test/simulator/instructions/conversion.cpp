// Moves, conversions, comparisons and selection.
#include <algorithm>
#include <cmath>
#include <limits>

#include "test/simulator/instructions/lanewise.h"

namespace kiln::sim {
namespace {

// mov also packs a vector into a register, or unpacks one.
Action move_bits(Decoder& decoder, const Type& type) {
  const Operand &to = decoder.operand(0), &from = decoder.operand(1);
  if (from.text == "%clock" || from.text == "%clock64" || from.text == "%globaltimer") {
    // Time runs fast, so that a kernel that waits for it to pass is soon done.
    return [result = decoder.destination()](Warp& warp, Mask lanes) {
      for (const int lane : LanesOf(lanes)) warp.set(result, lane, warp.executed() * 1024);
    };
  }
  if (to.kind != Operand::group && from.kind != Operand::group)
    return with_word(type, [&]<class T>(T) { return lanewise<T, T>(decoder, std::identity()); });

  const std::vector<Register> results = decoder.destinations();
  const int result_bits = type.total_bits() / static_cast<int>(results.size());
  const int part_bits = type.total_bits() / std::max(static_cast<int>(from.items.size()), 1);
  const std::vector<Register> parts = decoder.sources(from, part_bits == 64 ? type : type_of<u32>());
  return [=](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) {
      u64 whole = 0;
      for (std::size_t i = 0; i < parts.size(); ++i)
        whole |= low_bits(warp.get(parts[i], lane), part_bits) << i * part_bits;
      for (std::size_t i = 0; i < results.size(); ++i) warp.set(results[i], lane, whole >> i * result_bits);
    }
  };
}

// To double, with any bits that are lost left in the last, so that it can be rounded again.
double integer_to_double(const Type& from, u64 bits, bool rounds_again) {
  const u64 extended = from.extend(bits);
  const bool negative = from.kind == Type::signed_integer && static_cast<i64>(extended) < 0;
  u64 magnitude = negative ? -extended : extended;
  if (rounds_again && magnitude >> 53 != 0)
    magnitude = (magnitude >> 11 | (low_bits(magnitude, 11) != 0)) << 11;
  return (negative ? -1.0 : 1.0) * static_cast<double>(magnitude);
}

// Clamps to the type's range. NaN becomes 0, or in 64 bits only the top bit.
u64 to_integer(const Type& to, long double value) {
  if (std::isnan(value)) return to.bits == 64 ? u64{1} << 63 : 0;
  const u64 largest = low_bits(~u64{0}, to.bits - (to.kind == Type::signed_integer));
  if (value >= static_cast<long double>(largest)) return largest;
  if (value >= 0) return static_cast<u64>(value);
  if (to.kind != Type::signed_integer) return 0;
  return -value > static_cast<long double>(largest) ? ~largest : -static_cast<u64>(-value);
}

Action convert_integers(Decoder& decoder, const Type& to, const Type& from) {
  if (!decoder.take("sat")) {
    return [=, source = decoder.source(1, from), result = decoder.destination()](Warp& warp, Mask lanes) {
      for (const int lane : LanesOf(lanes))
        warp.set(result, lane, to.extend(from.extend(warp.get(source, lane))));
    };
  }
  return each_lane(decoder, {from}, [=](const Bits& x) {
    const u64 value = from.extend(x[0]);
    return from.kind == Type::signed_integer ? to_integer(to, static_cast<i64>(value))
                                             : to_integer(to, value);
  });
}

Action convert(Decoder& decoder) {
  const Type to = decoder.type(), from = decoder.type();
  if (!to.is_float() && !from.is_float()) return convert_integers(decoder, to, from);

  const Rounding rounding = decoder.rounding().value_or(Rounding::nearest_even);
  const int to_whole = decoder.take_one_of({"rni", "rzi", "rmi", "rpi"});
  const bool flushes = decoder.take("ftz"), clamps = decoder.take("sat"), rectifies = decoder.take("relu");
  const bool stays_finite = decoder.take("satfinite");
  const bool flushes_source = flushes && from.name == "f32", flushes_result = flushes && to.name == "f32";

  const auto convert_one = [=](u64 bits) {
    double value = from.is_float() ? from.decode(bits) : integer_to_double(from, bits, to.bits < 64);
    if ((flushes_source || flushes_result) && std::abs(value) < std::numeric_limits<float>::min()) value *= 0;
    if (to_whole == 0) value = std::nearbyint(value);
    if (to_whole == 1) value = std::trunc(value);
    if (to_whole == 2) value = std::floor(value);
    if (to_whole == 3) value = std::ceil(value);
    if (!to.is_float()) return to_integer(to, value);
    if (clamps) value = value > 0 ? std::min(value, 1.0) : 0;
    if (rectifies && value <= 0) value = 0;
    return to.encode(value, rounding, stays_finite);
  };
  // Of two sources, the first goes to the upper half.
  return each_lane(decoder, {from, from}, [=](const Bits& x) {
    if (to.count == 1) return convert_one(x[0]);
    if (from.count == 2) return convert_one(x[0] >> from.bits) << to.bits | convert_one(x[0]);
    return convert_one(x[0]) << to.bits | convert_one(x[1]);
  });
}

Action convert_address(Decoder& decoder) {
  const bool to_space = decoder.take("to");
  const u64 window = window_of(decoder.space());
  decoder.require({"u64"});
  return lanewise<u64, u64>(decoder,
                            [=](u64 address) { return to_space ? address - window : address + window; });
}

// The outcomes for which a comparison is true.
enum Outcome : u32 { less = 1, equal = 2, greater = 4, unordered = 8 };

u32 take_comparison(Decoder& decoder) {
  // An index in this list, plus 1, is the set of its outcomes.
  const int index = decoder.take_one_of(
      {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (index >= 0) return index + 1;
  const int of_unsigned = decoder.take_one_of({"lo", "ls", "hi", "hs"});
  if (of_unsigned < 0) decoder.unknown();
  return std::array<u32, 4>{less, less | equal, greater, greater | equal}[of_unsigned];
}

template <class T>
u32 compare(T a, T b, u32 wanted) {
  const u32 outcome = a < b ? less : a == b ? equal : a > b ? greater : unordered;
  return (outcome & wanted) != 0;
}

Action comparison(Decoder& decoder, const Type& type) {
  const u32 wanted = take_comparison(decoder);
  const auto of = [&]<class T>(T) {
    return lanewise<u32, T, T>(decoder, [wanted](T a, T b) { return compare(a, b, wanted); });
  };
  if (!type.is_float()) return with_integer(decoder, type, of);
  if (type.count != 1) decoder.unknown();
  const bool flushes = decoder.take("ftz");
  if (type.name == "f32" && !flushes) return of(0.F);
  const double least = flushes ? type.decode(1 << type.format.mantissa_bits) : 0;
  return each_lane(decoder, {type, type}, [=](const Bits& x) {
    const double a = type.decode(x[0]), b = type.decode(x[1]);
    return compare(std::abs(a) < least ? 0 : a, std::abs(b) < least ? 0 : b, wanted);
  });
}

// setp.CMP.BOOL p, a, b, c
Action set_predicate(Decoder& decoder) {
  Action action = comparison(decoder, decoder.type());
  const int combination = decoder.take_one_of({"and", "or", "xor"});
  if (combination < 0) return action;
  return [=, action = std::move(action), other = decoder.source(3), result = decoder.destination()](
             Warp& warp, Mask lanes) {
    const Mask c = warp.ballot(other);
    action(warp, lanes);
    const Mask t = warp.ballot(result), combined = std::array{t & c, t | c, t ^ c}[combination];
    for (const int lane : LanesOf(lanes)) warp.set(result, lane, combined >> lane);
  };
}

Action test_property(Decoder& decoder) {
  const Type type = decoder.type();
  const int property = decoder.take_one_of({"finite", "infinite", "number", "notanumber"});
  if (property < 0) decoder.unknown();
  return each_lane(decoder, {type}, [=](const Bits& x) {
    const double a = type.decode(x[0]);
    return std::array{std::isfinite(a), std::isinf(a), !std::isnan(a), std::isnan(a)}[property];
  });
}

Action select(Decoder& decoder) {
  return with_word(decoder.type(), [&]<class T>(T) {
    return lanewise<T, T, T, u32>(decoder, [](T a, T b, u32 c) { return (c & 1) != 0 ? a : b; });
  });
}

}  // namespace

bool decode_conversion(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "mov") {
    decoder.emit(move_bits(decoder, decoder.type())).accumulators = Instruction::Accumulators::copied;
    return true;
  }
  static constexpr Decoder::Maker makers[] = {{"cvt", convert},
                                              {"cvta", convert_address},
                                              {"setp", set_predicate},
                                              {"testp", test_property},
                                              {"selp", select}};
  return decoder.emit_from(makers);
}

}  // namespace kiln::sim
