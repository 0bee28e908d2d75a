// The commands that maintain the cache: list, clear, pin, verify, export and import.
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Signals.h>

#include <algorithm>
#include <tuple>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"
#include "jit/support/fail.h"

namespace kiln::cli {
namespace {

// A larger cache is printed as several tables, so that memory stays constant.
constexpr int table_rows = 4096;

void print_sorted(std::vector<PlanInfo> plans, bool is_wide) {
  std::stable_sort(plans.begin(), plans.end(), [](const PlanInfo& a, const PlanInfo& b) {
    const auto order = std::tie(a.name, a.gpu) <=> std::tie(b.name, b.gpu);
    return std::is_eq(order) ? llvm::StringRef(a.sizes).compare_numeric(b.sizes) < 0 : std::is_lt(order);
  });
  if (!plans.empty()) print_plans(plans, is_wide);
}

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

void print_contents(const Flags& flags, std::string_view verb, const CacheContents& contents) {
  if (flags.json()) {
    print_json(contents);
    return;
  }
  for (const std::string& damage : contents.damage) print_line(damage);
  print("{} {}, {} and {}", verb, counted(contents.plans, "plan"), counted(contents.timings, "timing"),
        counted(contents.pins, "pin"));
}

}  // namespace

ExitStatus list(const Invocation& invocation) {
  Flags flags;
  const bool& is_wide = flags.toggle("wide", "Print whole names, however long the lines get");
  flags.parse(invocation, {});
  const Session session = flags.open_session();
  if (flags.json()) {
    print_json_plans(session);
    return done;
  }

  std::vector<PlanInfo> plans;
  std::int64_t count = 0;
  session.list([&](const PlanInfo& plan) {
    plans.push_back(plan);
    if (++count % table_rows == 0) print_sorted(std::exchange(plans, {}), is_wide);
  });
  print_sorted(std::move(plans), is_wide);
  note("{} in {}", counted(count, "plan"), SessionAccess::store(session).folder());
  return done;
}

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

ExitStatus pin(const Invocation& invocation) {
  Flags flags;
  const GraphFlags graph_flags(flags);
  const auto& name = flags.text("plan", "NAME", "The plan to pin, as `kiln explain` prints it");
  const auto& removed = flags.repeated("remove", "KEY", "Remove the pin with this key");
  const std::vector<std::string> paths = flags.parse(invocation, {"GRAPH", 0, 1});
  if (paths.empty() != name.empty() || (paths.empty() ? graph_flags.any() : !removed.empty())) {
    fail(ErrorCode::invalid_argument,
         "usage: kiln pin GRAPH --plan NAME [--dim ...] to pin, kiln pin to list, kiln pin --remove KEY to "
         "remove");
  }
  const Session session = flags.open_session();
  if (!removed.empty()) {
    const std::int64_t count = session.unpin(removed);
    flags.json() ? print_json_removed(count) : print("removed {}", counted(count, "pin"));
    return done;
  }

  const std::vector<PinInfo> pins =
      paths.empty() ? session.pins() : session.pin(graph_flags.load(paths.front()), name);
  ExitStatus status = done;
  Table rows{{"PIN", "GRAPH", "SIZES", "GPU", "PLAN"}};
  for (const PinInfo& each : pins) {
    rows.push_back({each.key.substr(0, shown_key_digits), each.name, each.sizes.empty() ? "-" : each.sizes,
                    each.gpu, each.plan});
    if (each.fault.empty()) continue;
    note("kiln: the pin {} no longer builds: {}", each.key, each.fault);
    status = failed;
  }
  if (flags.json()) {
    print_json(pins);
  } else {
    pins.empty() ? note("no pins") : print_table(std::move(rows));
  }
  return status;
}

ExitStatus export_bundle(const Invocation& invocation) {
  Flags flags;
  const std::string path = flags.parse(invocation, {"FILE", 1, 1}).front();
  const auto remove_on_signal = [](const std::string& draft) { llvm::sys::RemoveFileOnSignal(draft); };
  const auto [plans, timings, pins] =
      SessionAccess::store(flags.open_session()).export_bundle(path, remove_on_signal);
  print_contents(flags, "exported", {plans, timings, pins});
  return done;
}

ExitStatus import_bundle(const Invocation& invocation) {
  Flags flags;
  const std::string path = flags.parse(invocation, {"FILE", 1, 1}).front();
  print_contents(flags, "imported", flags.open_session().import_bundle(path));
  return done;
}

ExitStatus verify(const Invocation& invocation) {
  Flags flags;
  flags.parse(invocation, {});
  const CacheContents contents = flags.open_session().verify();
  print_contents(flags, "whole:", contents);
  return contents.damage.empty() ? done : failed;
}

}  // namespace kiln::cli
