// The commands on one graph: explain ranks its plans, and run checks and times one.
#include <algorithm>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"
#include "heuristics/rank.h"
#include "jit/engines/emit.h"
#include "jit/fusion/partition.h"
#include "jit/graph/graph_def.h"
#include "jit/launch/driver.h"
#include "jit/support/fail.h"

namespace kiln::cli {
namespace {

// Leaves out each knob that the engine would derive, so the name still means the same plan.
std::string shorten_plan(const std::string& whole, const Partition& parts, const GpuProfile& gpu) {
  const auto is_same = [&](const std::string& name) {
    try {
      return resolve_plan(parts, gpu, name).name() == whole;
    } catch (const Error&) {
      return false;
    }
  };
  std::string name = whole;
  for (std::size_t equals = name.size(); (equals = name.rfind('=', equals)) != std::string::npos;) {
    if (name[--equals] == '<') continue;
    const std::size_t before = name.find_last_of("[,", equals), after = name.find_first_of(",]", equals);
    // A setting goes with one comma, and the last of a list with both brackets.
    const bool is_first = name[before] == '[', is_last = name[after] == ']';
    const std::size_t start = is_first && !is_last ? before + 1 : before, end = is_first ? after + 1 : after;
    const std::string shorter = name.substr(0, start) + name.substr(end);
    if (is_same(shorter)) name = shorter;
    equals = before;
  }
  return name;
}

void print_explanation(const Explanation& explanation, const Partition& parts, const GpuProfile& gpu,
                       bool is_wide) {
  for (int place = 0; const auto& [plan, launches] : explanation.plans) {
    const std::string count = launches == 1 ? "" : fmt::format("  ({} launches)", launches);
    const std::string name = is_wide ? plan : shorten_plan(plan, parts, gpu);
    print_wrapped(fmt::format("{:>2}. {}{}", ++place, name, count), "  ", is_wide ? "" : "+|, ");
  }
  if (explanation.plans.empty()) print("  no engine serves it");
  for (const auto& [engine, reason] : explanation.declined)
    print_wrapped(engine == own_kernels ? reason : fmt::format("{} declines: {}", engine, reason), "  ",
                  is_wide ? "" : " ");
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
  if (check) measurement.verdict = Trial(plan.graph(), sizes).check(plan);
  // The time of a wrong result must never count in a plan's favour.
  if (check && !measurement.verdict->passed) return measurement;
  if (system_driver().is_simulated) {
    if (!check) Trial(plan.graph(), sizes).run(plan);
    return measurement;
  }
  // The stored time competes with the tuner's, which are of full sequences.
  measurement.time_us = Trial(plan.graph(), sizes, {.full_sequences = true}).time({plan}).front();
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
  const bool& is_wide = flags.toggle("wide", "Print every knob, and each plan on one line");
  const std::vector<std::string> paths = flags.parse(invocation, {"GRAPH", 1, 1});
  const Graph graph = graph_flags.load(paths.front());
  const Session session = flags.open_session();

  std::vector<Explained> cases;
  for (const Sizes& sizes : combinations(graph)) cases.push_back({sizes, session.explain(graph, sizes)});
  if (flags.json()) {
    print_json(cases);
  } else {
    const GpuProfile& gpu = SessionAccess::gpu(session);
    const Problem problem = canonicalize(GraphAccess::def(graph)).problem;
    const Partition parts = partition(problem);
    for (const auto& [sizes, explanation] : cases) {
      print("{} on {}{}{}", graph.name(), gpu.name, sizes.empty() ? "" : " at ", show_sizes(sizes));
      print_explanation(explanation, parts, gpu, is_wide);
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
