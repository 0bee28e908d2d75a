// kiln export, import and verify: the commands that go through a whole cache or bundle.
#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"

namespace kiln::cli {
namespace {

void report(const Flags& flags, std::string_view verb, const CacheContents& contents) {
  if (flags.json()) {
    print_json(contents);
    return;
  }
  for (const std::string& damage : contents.damage) print_line(damage);
  print("{} {}, {} and {}", verb, counted(contents.plans, "plan"), counted(contents.timings, "timing"),
        counted(contents.pins, "pin"));
}

}  // namespace

ExitStatus export_bundle(const Invocation& invocation) {
  Flags flags;
  const std::string path = flags.parse(invocation, {"FILE", 1, 1}).front();
  report(flags, "exported", flags.open_session().export_bundle(path));
  return done;
}

ExitStatus import_bundle(const Invocation& invocation) {
  Flags flags;
  const std::string path = flags.parse(invocation, {"FILE", 1, 1}).front();
  report(flags, "imported", flags.open_session().import_bundle(path));
  return done;
}

ExitStatus verify(const Invocation& invocation) {
  Flags flags;
  flags.parse(invocation, {});
  const CacheContents contents = flags.open_session().verify();
  report(flags, "whole:", contents);
  return contents.damage.empty() ? done : failed;
}

}  // namespace kiln::cli
