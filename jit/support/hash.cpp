// XXH3-128 keys and checksums.
#include "jit/support/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <charconv>

#include "jit/support/format.h"

namespace kiln {

std::string Key::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

std::optional<Key> Key::from_hex(std::string_view digits) {
  const auto parse = [](const char* first, std::uint64_t& half) {
    return std::from_chars(first, first + 16, half, 16).ptr == first + 16;
  };
  Key key;
  if (digits.size() != 32 || !parse(digits.data(), key.high) || !parse(digits.data() + 16, key.low)) {
    return std::nullopt;
  }
  return key;
}

Key hash_fields(std::initializer_list<std::string_view> fields) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (const std::string_view field : fields) {
    const std::uint64_t length = field.size();
    XXH3_128bits_update(&state, &length, sizeof length);
    XXH3_128bits_update(&state, field.data(), field.size());
  }
  const XXH128_hash_t digest = XXH3_128bits_digest(&state);
  return {digest.high64, digest.low64};
}

}  // namespace kiln
