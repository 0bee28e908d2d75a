// Checks and times many plans of many graphs, for fitting the ranking rules.
//
//   sweep JOBS.json [MILLISECONDS_FOR_EACH_PLAN] > times.tsv
//
// JOBS.json is a list of {"graph": {...}, "plans": [NAME...], "top": N}. The first value of each of the
// graph's `dims` is run, on the named plans and on the first N that the rule ranks. With "check": false,
// a job's plans are not compared with the reference. A time of 0 only compiles, into the cache.
#include <llvm/Support/Parallel.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

#include "api/tuning/trial.h"
#include "jit/support/format.h"
#include "kiln/session.h"

namespace {

using Json = nlohmann::ordered_json;

struct Entry {
  std::string name;
  int place;  // in the rule's order, or -1
  std::optional<kiln::Plan> plan = {};
};

struct Job {
  kiln::Graph graph;
  bool is_checked;
  std::vector<Entry> entries = {};

  std::vector<kiln::Dim> dims() const {
    std::vector<kiln::Dim> first;
    for (const auto& [symbol, values] : graph.dims()) first.push_back({symbol, values.front()});
    return first;
  }
};

Job read_job(const kiln::Session& session, const Json& json) {
  Job job{kiln::Graph::from_json(json.at("graph").dump()), json.value("check", true)};
  for (const auto& candidate : session.explain(job.graph, job.dims()).plans) {
    const int place = static_cast<int>(job.entries.size());
    if (place < json.value("top", 0)) job.entries.push_back({candidate.plan, place});
  }
  for (const Json& name : json.value("plans", Json::array())) job.entries.push_back({name, -1});
  return job;
}

void build(const kiln::Session& session, const Job& job, Entry& entry) {
  try {
    const kiln::Plan plan = session.plan(job.graph, {entry.name});
    entry.name = plan.prepare(job.dims()).name();
    entry.plan = plan;
  } catch (const kiln::Error& error) {
    if (error.code() != kiln::ErrorCode::unsupported)
      fmt::print(stderr, "{}: {}\n", job.graph.name(), error.what());
  }
}

void measure(const Job& job, double budget_ms) {
  // A kernel that hangs ends the run, and the last line of the log names it.
  constexpr unsigned timeout_s = 20;
  kiln::Trial trial(job.graph, job.dims());
  std::vector<const Entry*> right;
  std::vector<kiln::Plan> plans;
  for (const Entry& entry : job.entries) {
    if (!entry.plan) continue;
    fmt::print(stderr, "checking {} {}\n", job.graph.name(), entry.name);
    alarm(timeout_s);
    const kiln::Verdict verdict = job.is_checked ? trial.check(*entry.plan) : kiln::Verdict{.passed = true};
    if (!verdict.passed) {
      fmt::print(stderr, "WRONG {} {}: {}\n", job.graph.name(), entry.name, verdict.message);
      continue;
    }
    right.push_back(&entry);
    plans.push_back(*entry.plan);
  }
  alarm(3 * timeout_s);
  const std::vector<double> times = plans.empty() ? std::vector<double>() : trial.time(plans, budget_ms);
  for (std::size_t i = 0; i < times.size(); ++i) {
    fmt::print("{}\t{}\t{}\t{:.2f}\n", job.graph.name(), right[i]->place, right[i]->name, times[i]);
  }
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: sweep JOBS.json [MILLISECONDS_FOR_EACH_PLAN]");
  const kiln::Session session;
  std::ifstream file(argv[1]);
  if (!file) throw std::invalid_argument(fmt::format("{}: cannot be read", argv[1]));
  std::vector<Job> jobs;
  for (const Json& json : Json::parse(file)) jobs.push_back(read_job(session, json));

  std::vector<std::pair<const Job*, Entry*>> builds;
  for (Job& job : jobs) {
    for (Entry& entry : job.entries) builds.emplace_back(&job, &entry);
  }
  llvm::parallelForEach(builds, [&](const auto& pair) { build(session, *pair.first, *pair.second); });
  const double budget_ms = argc > 2 ? std::stod(argv[2]) : 5;
  if (budget_ms == 0) return 0;
  for (const Job& job : jobs) measure(job, budget_ms);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "sweep: %s\n", error.what());
  return 1;
}
