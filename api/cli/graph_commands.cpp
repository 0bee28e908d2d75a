// The commands on one graph: explain ranks its plans, and run checks and times one.
#include <algorithm>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"
#include "jit/graph/graph_def.h"
#include "jit/launch/driver.h"
#include "jit/support/fail.h"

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

void require_values(const Graph& graph, const std::string& path) {
  for (const std::string& symbol : GraphAccess::def(graph).symbols) {
    if (graph.dims().contains(symbol)) continue;
    fail(ErrorCode::invalid_argument, "{0}: {1} has no value; list some in \"dims\", or give --dim {1}=128",
         path, symbol);
  }
}

void require_gpu() {
  try {
    system_driver();
  } catch (const Error& error) {
    fail(error.code(), "run needs a GPU: {}; without one, `kiln warm GRAPH --gpu h100` still compiles",
         error.what());
  }
}

Measurement measure(const Plan& plan, const Sizes& sizes, bool check) {
  Measurement measurement{sizes, plan.prepare(sizes).name()};
  Trial trial(plan.graph(), sizes);
  if (check) measurement.verdict = trial.check(plan);
  // The time of a wrong result must never count in a plan's favour.
  if (check && !measurement.verdict->passed) return measurement;
  if (system_driver().is_simulated) {
    if (!check) trial.run(plan);
    return measurement;
  }
  measurement.time_us = trial.time({plan}).front();
  SessionAccess::record_timing(plan, sizes, *measurement.time_us);
  return measurement;
}

void print_measurement(const Graph& graph, const Measurement& measurement) {
  const auto& verdict = measurement.verdict;
  const char* outcome = !verdict ? "" : verdict->passed ? "passed  " : "FAILED  ";
  print("{} {:<16} {:>12}  {}{}", graph.name(), show_sizes(measurement.sizes), show_time(measurement.time_us),
        outcome, measurement.plan);
  std::fflush(stdout);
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

ExitStatus run(const Invocation& invocation) {
  Flags flags;
  const GraphFlags graph_flags(flags);
  const bool& check = flags.toggle("check", "Compare every element with the float64 reference");
  const auto& name = flags.text("plan", "NAME", "Run this plan, as `kiln explain` prints it");
  const std::vector<std::string> paths = flags.parse(invocation, {"GRAPH", 1, 1});
  const Graph graph = graph_flags.load(paths.front());
  require_values(graph, paths.front());
  const Plan plan = flags.open_session().plan(graph, {name});
  require_gpu();
  if (system_driver().is_simulated) note("kiln: the GPU is simulated, so nothing is timed");

  ExitStatus status = done;
  std::vector<Measurement> measurements;
  for (const Sizes& sizes : combinations(graph)) {
    const Measurement& latest = measurements.emplace_back(measure(plan, sizes, check));
    if (!flags.json()) print_measurement(graph, latest);
    if (check && !latest.verdict->passed) {
      note("kiln: {} {}: {}", graph.name(), show_sizes(sizes), latest.verdict->message);
      status = failed;
    }
  }
  if (flags.json()) print_json(measurements);
  return status;
}

}  // namespace kiln::cli
