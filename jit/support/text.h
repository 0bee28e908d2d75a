// Checking and showing text that a user supplied.
#pragma once

#include <string>
#include <string_view>

namespace kiln {

bool is_utf8(std::string_view text);
// As in C: ASCII letters, digits and _, with no digit first.
bool is_identifier(std::string_view text);

// Control characters become escapes such as \u001b, so that the result is one line and safe on a terminal.
// So do the high bytes of text that is not UTF-8.
std::string printable(std::string_view text);

// printable(text) as a JSON string, in its quotation marks.
std::string quote(std::string_view text);

}  // namespace kiln
