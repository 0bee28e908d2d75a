// kiln warm: compiles graphs into the cache.
#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "jit/support/fail.h"

namespace kiln::cli {
namespace {

int parse_jobs(const std::string& text) {
  constexpr int max_jobs = 1024;
  const std::int64_t jobs = text.empty() ? 0 : parse_count(text).value_or(-1);
  if (jobs < 0 || jobs > max_jobs) {
    fail(ErrorCode::invalid_argument,
         "--jobs is {}, but must be from 1 to {}, or 0 for one on each processor", text, max_jobs);
  }
  return static_cast<int>(jobs);
}

void print_graphs(const std::vector<Graph>& graphs) {
  Table rows{{"GRAPH", "SIZES"}};
  for (const Graph& graph : graphs) {
    const auto values = [](const auto& entry) { return entry.first + "=" + join(entry.second, ","); };
    rows.push_back({graph.name(), graph.dims().empty() ? "-" : join(graph.dims(), " ", values)});
  }
  print_table(std::move(rows));
}

}  // namespace

ExitStatus warm(const Invocation& invocation) {
  Flags flags;
  const auto& dims = flags.dims();
  const auto& jobs = flags.text("jobs", "N", "Compiles at once (default: one on each processor)");
  const bool& dry_run = flags.toggle("dry-run", "List the graphs and their sizes, and compile nothing");
  const std::vector<std::string> paths = flags.parse(invocation, {"GRAPH", 1, Flags::unlimited});
  const std::vector<Graph> graphs = load_graphs(paths, dims);
  const auto progress = [](const PlanInfo& plan, int count, int total) {
    note("[{}/{}] {} {}", count, total, plan.name, plan.sizes);
  };
  const WarmOptions options{.jobs = parse_jobs(jobs), .progress = progress};
  const Session session = flags.open_session();
  if (dry_run) {
    flags.json() ? print_json(graphs) : print_graphs(graphs);
    return done;
  }

  const WarmResult result = session.warm(graphs, options);
  if (flags.json()) {
    print_json(result);
  } else {
    print_plans(result.plans);
    print("{}: {} already cached, {} compiled", counted(std::ssize(result.plans), "plan"), result.hits,
          counted(result.compiled, "kernel"));
  }
  return done;
}

}  // namespace kiln::cli
