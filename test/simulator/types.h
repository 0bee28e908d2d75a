// PTX's types, and conversion between its floating-point formats and double.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "jit/support/fail.h"

namespace kiln::sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

// NaN in every floating-point format, and -1 as an index.
inline constexpr u8 poison_byte = 0xff;

// Ends the launch, or the loading of a module.
template <class... Args>
[[noreturn]] void fault(fmt::format_string<Args...> message, Args&&... args) {
  fail(ErrorCode::device, message, std::forward<Args>(args)...);
}

constexpr u64 low_bits(u64 value, int bits) { return bits >= 64 ? value : value & ((u64{1} << bits) - 1); }
constexpr i64 sign_extend(u64 value, int bits) {
  return static_cast<i64>(value << (64 - bits)) >> (64 - bits);
}

// Little-endian, of 1, 2, 4 or 8 bytes.
inline u64 load_bits(const u8* place, u32 bytes) {
  if (bytes == 4) return *reinterpret_cast<const u32*>(place);
  if (bytes == 2) return *reinterpret_cast<const u16*>(place);
  return bytes == 1 ? *place : *reinterpret_cast<const u64*>(place);
}

inline void store_bits(u8* place, u32 bytes, u64 bits) {
  if (bytes == 1) *place = static_cast<u8>(bits);
  if (bytes == 2) *reinterpret_cast<u16*>(place) = static_cast<u16>(bits);
  if (bytes == 4) *reinterpret_cast<u32*>(place) = static_cast<u32>(bits);
  if (bytes == 8) *reinterpret_cast<u64*>(place) = bits;
}

inline void check_alignment(u64 address, u32 align) {
  if ((address & (align - 1)) != 0) fault("the address {:#x} is not aligned to {} bytes", address, align);
}

// In PTX's order: .rn, .rz, .rm, .rp, .rna.
enum class Rounding { nearest_even, toward_zero, down, up, nearest_away };

struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  u32 largest;  // the bits of the largest finite number
  bool has_infinity;

  double decode(u32 bits) const;
  // NaN becomes the canonical one. A format without infinity always saturates.
  u32 encode(double value, Rounding rounding = Rounding::nearest_even, bool saturates = false) const;
};

struct Type {
  enum Kind { untyped, unsigned_integer, signed_integer, floating, predicate };

  std::string_view name;  // of one element: "f16" for f16x2
  Kind kind;
  int bits;       // of one element
  int count = 1;  // 2 for a packed type
  FloatFormat format = {};

  int total_bits() const { return bits * count; }
  bool is_float() const { return kind == floating; }
  // An integer's low bits, extended to 64 as its sign asks.
  u64 extend(u64 value) const {
    return kind == signed_integer ? sign_extend(value, bits) : low_bits(value, bits);
  }
  // One floating-point element, in the low bits.
  double decode(u64 value) const;
  u64 encode(double value, Rounding rounding = Rounding::nearest_even, bool saturates = false) const;
  // The value of every pattern of a floating-point element of at most 16 bits.
  const float* values() const;
};

// "f32", without the dot.
std::optional<Type> find_type(std::string_view name);
inline Type type_named(std::string_view name) { return find_type(name).value(); }

}  // namespace kiln::sim
