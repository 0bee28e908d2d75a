// Checking and showing text that a user supplied, and "did you mean" for names.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

bool is_utf8(std::string_view text);
// As in C: ASCII letters, digits and _, with no digit first.
bool is_identifier(std::string_view text);

// Control characters become escapes such as \u001b, so that the result is one line and safe on a terminal.
// So do the high bytes of text that is not UTF-8.
std::string printable(std::string_view text);

// printable(text) as a JSON string, in its quotation marks.
std::string quote(std::string_view text);

// The end of an error message about `typed`: `; did you mean "bias"?` if a known name is near it, and
// otherwise `; expected one of: ...` (or nothing, where there are no names or too many to list).
std::string suggest(std::string_view typed, const std::vector<std::string_view>& known);

// The position of `typed` among the known names. Otherwise it throws Error (invalid_argument), where `what`
// is such as "a mode": `"onw" is not a mode; did you mean "own"?`.
std::size_t parse_choice(std::string_view typed, std::string_view what,
                         const std::vector<std::string_view>& known);

}  // namespace kiln
