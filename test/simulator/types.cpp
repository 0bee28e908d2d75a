// The table of PTX's types, and rounding to any binary floating-point format.
#include "test/simulator/types.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <vector>

namespace kiln::sim {
namespace {

constexpr Type scalar_types[] = {
    {"pred", Type::predicate, 1},
    {"b8", Type::untyped, 8},
    {"b16", Type::untyped, 16},
    {"b32", Type::untyped, 32},
    {"b64", Type::untyped, 64},
    {"u8", Type::unsigned_integer, 8},
    {"u16", Type::unsigned_integer, 16},
    {"u32", Type::unsigned_integer, 32},
    {"u64", Type::unsigned_integer, 64},
    {"s8", Type::signed_integer, 8},
    {"s16", Type::signed_integer, 16},
    {"s32", Type::signed_integer, 32},
    {"s64", Type::signed_integer, 64},
    {"e2m1", Type::floating, 4, 1, {2, 1, 0x7, false}},
    {"e4m3", Type::floating, 8, 1, {4, 3, 0x7e, false}},
    {"e5m2", Type::floating, 8, 1, {5, 2, 0x7b, true}},
    {"f16", Type::floating, 16, 1, {5, 10, 0x7bff, true}},
    {"bf16", Type::floating, 16, 1, {8, 7, 0x7f7f, true}},
    {"tf32", Type::floating, 32, 1, {8, 10, 0x3fbff, true}},
    {"f32", Type::floating, 32, 1, {8, 23, 0x7f7fffff, true}},
    {"f64", Type::floating, 64},
};

// Below a tf32's mantissa.
int unused_bits(const Type& type) {
  return type.bits - 1 - type.format.exponent_bits - type.format.mantissa_bits;
}

bool rounds_away(Rounding rounding, bool negative, u64 kept, u64 dropped, u64 half) {
  switch (rounding) {
    case Rounding::nearest_even: return dropped + kept % 2 > half;
    case Rounding::nearest_away: return dropped >= half;
    case Rounding::down: return negative && dropped != 0;
    case Rounding::up: return !negative && dropped != 0;
    case Rounding::toward_zero: break;
  }
  return false;
}

}  // namespace

double FloatFormat::decode(u32 bits) const {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const auto magnitude = static_cast<u32>(low_bits(bits, exponent_bits + mantissa_bits));
  const double sign = (bits >> (exponent_bits + mantissa_bits) & 1) != 0 ? -1 : 1;
  if (magnitude == largest + 1 && has_infinity) return sign * std::numeric_limits<double>::infinity();
  if (magnitude > largest) return std::numeric_limits<double>::quiet_NaN();
  const int exponent = static_cast<int>(magnitude >> mantissa_bits);
  const u64 significand = low_bits(magnitude, mantissa_bits) | u64{exponent != 0} << mantissa_bits;
  const u64 unit_exponent = 1023 + std::max(exponent, 1) - bias - mantissa_bits;
  return sign * static_cast<double>(significand) * std::bit_cast<double>(unit_exponent << 52);
}

u32 FloatFormat::encode(double value, Rounding rounding, bool saturates) const {
  const int magnitude_bits = exponent_bits + mantissa_bits;
  if (std::isnan(value)) return (1U << magnitude_bits) - 1;
  const bool negative = std::signbit(value);
  const u32 sign = u32{negative} << magnitude_bits;
  if (value == 0) return sign;

  const auto bits = std::bit_cast<u64>(value);
  const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023;
  const int least_exponent = 2 - (1 << (exponent_bits - 1));
  const u64 significand = low_bits(bits, 52) | u64{1} << 52;
  const int shift = std::min(52 - mantissa_bits + std::max(least_exponent - exponent, 0), 62);
  const u64 kept = significand >> shift, half = u64{1} << (shift - 1);
  // The hidden bit carries into the exponent, as does a mantissa that rounds up past its end.
  const u64 magnitude = (static_cast<u64>(std::max(exponent - least_exponent, 0)) << mantissa_bits) + kept +
                        rounds_away(rounding, negative, kept, low_bits(significand, shift), half);
  if (magnitude <= largest) return sign | static_cast<u32>(magnitude);
  const bool overflows = std::isinf(value) || rounds_away(rounding, negative, 0, 2, 1);
  return sign | (largest + (overflows && has_infinity && !saturates));
}

double Type::decode(u64 value) const {
  if (bits == 64) return std::bit_cast<double>(value);
  return format.decode(static_cast<u32>(value) >> unused_bits(*this));
}

u64 Type::encode(double value, Rounding rounding, bool saturates) const {
  if (bits == 64) return std::bit_cast<u64>(value);
  return format.encode(value, rounding, saturates) << unused_bits(*this);
}

const float* Type::values() const {
  static const auto& tables = *[] {
    auto* all = new std::map<std::string_view, std::vector<float>>;
    for (const Type& type : scalar_types) {
      if (!type.is_float() || type.bits > 16) continue;
      std::vector<float>& table = (*all)[type.name];
      for (u32 pattern = 0; pattern < 1U << type.bits; ++pattern)
        table.push_back(static_cast<float>(type.decode(pattern)));
    }
    return all;
  }();
  return tables.at(name).data();
}

std::optional<Type> find_type(std::string_view name) {
  const bool packed = name.ends_with("x2");
  if (packed) name.remove_suffix(2);
  for (Type type : scalar_types) {
    if (type.name != name || (packed && !type.is_float())) continue;
    type.count = packed ? 2 : 1;
    return type;
  }
  return std::nullopt;
}

}  // namespace kiln::sim
