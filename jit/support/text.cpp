// Checking and showing text that a user supplied.
#include "jit/support/text.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ConvertUTF.h>

#include <algorithm>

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

}  // namespace kiln
