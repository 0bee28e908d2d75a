// Checking and showing text that a user supplied, and "did you mean" for names.
#include "jit/support/text.h"
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/ConvertUTF.h>
#include <algorithm>
#include "jit/support/fail.h"
#include "jit/support/format.h"

namespace kiln {

bool is_utf8(std::string_view text) {
  const auto* first = reinterpret_cast<const llvm::UTF8*>(text.data());
  return llvm::isLegalUTF8String(&first, first + text.size()) != 0;
}

bool is_identifier(std::string_view text) {
  const auto is_word = [](char letter) { return llvm::isAlnum(letter) || letter == '_'; };
  return !text.empty() && !llvm::isDigit(text[0]) && std::all_of(text.begin(), text.end(), is_word);
}

std::string printable(std::string_view text) {
  const bool keep_high_bytes = is_utf8(text);
  const auto byte = [&](std::size_t index) -> unsigned { return static_cast<unsigned char>(text[index]); };
  std::string shown;
  for (std::size_t index = 0; index < text.size(); ++index) {
    // Terminals also obey U+0080 to U+009F, which UTF-8 writes as 0xc2 and the code itself.
    if (keep_high_bytes && byte(index) == 0xc2 && byte(index + 1) < 0xa0) {
      shown += fmt::format("\\u{:04x}", byte(++index));
    } else if (byte(index) < 0x20 || byte(index) == 0x7f || (byte(index) > 0x7f && !keep_high_bytes)) {
      shown += fmt::format("\\u{:04x}", byte(index));
    } else {
      shown += text[index];
    }
  }
  return shown;
}

std::string quote(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter;
  }
  return '"' + printable(escaped) + '"';
}

std::string suggest(std::string_view typed, const std::vector<std::string_view>& known) {
  constexpr std::size_t most_listed = 32;
  const unsigned tolerance = typed.size() < 4 ? 1 : typed.size() < 9 ? 2 : 3;
  const std::string lowered = llvm::StringRef(typed).lower();
  unsigned best = tolerance + 1;
  std::string_view nearest;
  for (const std::string_view name : known) {
    // The distance is at least the difference in length, so a huge name costs nothing.
    if (typed.size() > name.size() + tolerance) continue;
    const unsigned distance = llvm::StringRef(lowered).edit_distance(llvm::StringRef(name).lower(),
                                                                     /*AllowReplacements=*/true, tolerance);
    // Of two that are as near, one of the same length is the likelier: letters may have been swapped.
    if (distance < best || (distance == best && !nearest.empty() && name.size() == typed.size() &&
                            nearest.size() != typed.size())) {
      best = distance;
      nearest = name;
    }
  }
  if (!nearest.empty()) return fmt::format("; did you mean {}?", quote(nearest));
  if (known.empty() || known.size() > most_listed) return "";
  return "; expected one of: " + join(known, ", ", printable);
}

std::size_t parse_choice(std::string_view typed, std::string_view what,
                         const std::vector<std::string_view>& known) {
  const auto found = std::find(known.begin(), known.end(), typed);
  if (found == known.end())
    fail(ErrorCode::invalid_argument, "{} is not {}{}", quote(typed), what, suggest(typed, known));
  return found - known.begin();
}

}  // namespace kiln
