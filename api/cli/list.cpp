// kiln list: the cached plans.
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <tuple>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"

namespace kiln::cli {
namespace {

// A larger cache is printed as several tables, so that memory stays constant.
constexpr int table_rows = 4096;

void print_sorted(std::vector<PlanInfo> plans) {
  std::stable_sort(plans.begin(), plans.end(), [](const PlanInfo& a, const PlanInfo& b) {
    const auto order = std::tie(a.name, a.gpu) <=> std::tie(b.name, b.gpu);
    return std::is_eq(order) ? llvm::StringRef(a.sizes).compare_numeric(b.sizes) < 0 : std::is_lt(order);
  });
  if (!plans.empty()) print_plans(plans);
}

}  // namespace

ExitStatus list(const Invocation& invocation) {
  Flags flags;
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
    if (++count % table_rows == 0) print_sorted(std::exchange(plans, {}));
  });
  print_sorted(std::move(plans));
  note("{} in {}", counted(count, "plan"), SessionAccess::store(session).folder());
  return done;
}

}  // namespace kiln::cli
