// kiln clear: removes plans from the cache.
#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "jit/support/fail.h"

namespace kiln::cli {
namespace {

std::chrono::seconds parse_age(std::string_view text) {
  constexpr std::pair<char, std::int64_t> units[] = {
      {'s', 1}, {'m', 60}, {'h', 3600}, {'d', 86400}, {'w', 604800}};
  constexpr std::int64_t most = 999'999'999;
  const auto count = parse_count(text.substr(0, text.size() - 1));
  for (const auto& [unit, seconds] : units) {
    if (count && *count <= most && text.back() == unit) return std::chrono::seconds(*count * seconds);
  }
  fail(ErrorCode::invalid_argument,
       "--older-than is {}, but must be a whole number up to {} and one of s, m, h, d and w, as in 30d", text,
       most);
}

}  // namespace

ExitStatus clear(const Invocation& invocation) {
  Flags flags;
  const bool& all = flags.toggle("all", "Remove every plan and timing");
  const bool& stale = flags.toggle("stale", "Remove the plans of other builds of Kiln");
  const auto& age = flags.text("older-than", "AGE", "Remove the plans unused for this long: 30d, 12h, 2w");
  ClearOptions options{
      .keys = flags.parse(invocation, {"KEY", 0, Flags::unlimited}), .all = all, .stale = stale};
  if (!age.empty()) options.older_than = parse_age(age);
  if (options.keys.empty() && !all && !stale && age.empty()) {
    fail(ErrorCode::invalid_argument,
         "say which plans to remove: their keys, --all, --stale or --older-than 30d");
  }

  const std::int64_t removed = flags.open_session().clear(options);
  flags.json() ? print_json_removed(removed) : print("removed {}", counted(removed, "plan"));
  return done;
}

}  // namespace kiln::cli
