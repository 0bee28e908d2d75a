// XXH3-128 keys and checksums.
#pragma once

#include <compare>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

struct Key {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  // 32 lower-case digits.
  std::string hex() const;
  static std::optional<Key> from_hex(std::string_view digits);

  auto operator<=>(const Key&) const = default;
};

// Each field is hashed with its length, so moving a byte from one field to the next changes the key.
Key hash_fields(std::initializer_list<std::string_view> fields);

}  // namespace kiln
