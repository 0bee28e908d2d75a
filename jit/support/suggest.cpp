// "Did you mean" for names that a user typed.
#include "jit/support/suggest.h"

#include <llvm/ADT/StringRef.h>

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {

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
    if (distance < best) {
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
