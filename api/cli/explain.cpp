// kiln explain: the ranked plans for a graph, and why the other engines decline.
#include <algorithm>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"

namespace kiln::cli {
namespace {

void print_explanation(const Explanation& explanation) {
  Table plans;
  for (const auto& [plan, launches] : explanation.plans) {
    plans.push_back({"", fmt::format("{}.", plans.size() + 1), plan,
                     launches == 1 ? "" : fmt::format("{} launches", launches)});
  }
  print_table(plans.empty() ? Table{{"", "no engine serves it"}} : plans);
  Table refusals;
  for (const auto& [engine, reason] : explanation.declined)
    refusals.push_back({"", engine + " declines:", reason});
  print_table(std::move(refusals));
}

}  // namespace

ExitStatus explain(const Invocation& invocation) {
  Flags flags;
  const GraphFlags graph_flags(flags);
  const std::vector<std::string> paths = flags.parse(invocation, {"GRAPH", 1, 1});
  const Graph graph = graph_flags.load(paths.front());
  const Session session = flags.open_session();

  std::vector<Explained> cases;
  for (const Sizes& sizes : combinations(graph)) cases.push_back({sizes, session.explain(graph, sizes)});
  if (flags.json()) {
    print_json(cases);
  } else {
    for (const auto& [sizes, explanation] : cases) {
      print("{} on {}{}{}", graph.name(), SessionAccess::gpu(session).name, sizes.empty() ? "" : " at ",
            show_sizes(sizes));
      print_explanation(explanation);
    }
  }
  const auto is_served = [](const Explained& each) { return !each.explanation.plans.empty(); };
  return std::all_of(cases.begin(), cases.end(), is_served) ? done : failed;
}

}  // namespace kiln::cli
