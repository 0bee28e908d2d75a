// "Did you mean" for names that a user typed.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

// The end of an error message about `typed`: `; did you mean "bias"?` if a known name is near it, and
// otherwise `; expected one of: ...` (or nothing, where there are no names or too many to list).
std::string suggest(std::string_view typed, const std::vector<std::string_view>& known);

// The position of `typed` among the known names. Otherwise it throws Error (invalid_argument), where `what`
// is such as "a mode": `"onw" is not a mode; did you mean "own"?`.
std::size_t parse_choice(std::string_view typed, std::string_view what,
                         const std::vector<std::string_view>& known);

}  // namespace kiln
