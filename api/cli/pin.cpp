// kiln pin: fixes the choice of plan, and lists or removes such pins.
#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "jit/support/fail.h"

namespace kiln::cli {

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

}  // namespace kiln::cli
