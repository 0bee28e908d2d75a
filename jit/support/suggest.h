// "Did you mean" for names that a user typed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

// The end of an error message about `typed`: `; did you mean "bias"?` if a known name is near it, and
// otherwise `; expected one of: ...` (or nothing, where there are no names or too many to list).
std::string suggest(std::string_view typed, const std::vector<std::string_view>& known);

}  // namespace kiln
