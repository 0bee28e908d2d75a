// kiln list: the cached plans.
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <tuple>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"

namespace kiln::cli {

ExitStatus list(const Invocation& invocation) {
  Flags flags;
  flags.parse(invocation, {});
  const Session session = flags.open_session();
  if (flags.json()) {
    print_json_plans(session);
    return done;
  }

  std::vector<PlanInfo> plans = session.list();
  std::stable_sort(plans.begin(), plans.end(), [](const PlanInfo& a, const PlanInfo& b) {
    const auto order = std::tie(a.name, a.gpu) <=> std::tie(b.name, b.gpu);
    return std::is_eq(order) ? llvm::StringRef(a.sizes).compare_numeric(b.sizes) < 0 : std::is_lt(order);
  });
  if (!plans.empty()) print_plans(plans);
  note("{} in {}", counted(std::ssize(plans), "plan"), SessionAccess::store(session).folder());
  return done;
}

}  // namespace kiln::cli
