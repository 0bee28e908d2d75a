// Checks many plans at once.
#include "test/support/kernel_cases.h"

#include <doctest/doctest.h>
#include <llvm/Support/Parallel.h>

#include <cstdlib>
#include <future>

#include "api/session/access.h"
#include "api/session/request.h"
#include "heuristics/rank.h"
#include "jit/launch/driver.h"
#include "jit/support/format.h"
#include "kiln/session.h"
#include "test/support/gemms.h"

namespace kiln::test {
namespace {

// A kernel that hangs cannot be stopped, so this names it and ends the program.
class Watchdog {
 public:
  explicit Watchdog(std::string what)
      : timer_(std::async(std::launch::async, watch, done_.get_future(), std::move(what))) {}
  ~Watchdog() { done_.set_value(); }

 private:
  static void watch(std::future<void> done, const std::string& what) {
    // The simulator is slow, and reports a deadlock by itself.
    if (system_driver().is_simulated) return;
    if (done.wait_for(std::chrono::seconds(60)) == std::future_status::ready) return;
    fmt::print(stderr, "still running after 60 s: {}\n", what);
    std::_Exit(1);
  }

  std::promise<void> done_;
  std::future<void> timer_;
};

// `fault_of` gives an empty string for a case that is right.
template <class Function>
void check_each(const std::vector<KernelCase>& cases, Function fault_of) {
  REQUIRE(!cases.empty());
  std::vector<std::string> faults(cases.size());
  llvm::parallelForEach(cases, [&](const KernelCase& one) {
    std::string& fault = faults[&one - cases.data()];
    try {
      fault = fault_of(one);
    } catch (const std::exception& error) {
      fault = error.what();
    }
  });
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const std::string report = fmt::format("{} {}: {}", cases[i].graph.name(), cases[i].plan, faults[i]);
    CHECK_MESSAGE(faults[i].empty(), report);
  }
}

}  // namespace

std::vector<KernelCase> on_each(const std::vector<Graph>& graphs, const std::vector<std::string>& plans,
                                const TrialOptions& options) {
  std::vector<KernelCase> cases;
  for (const Graph& graph : graphs) {
    for (const std::string& plan : plans) cases.push_back({graph, plan, options});
  }
  return cases;
}

Problem problem_of(const Graph& graph) { return canonicalize(GraphAccess::def(graph)).problem; }

EmittedPlan emit_for(const Graph& graph, const std::string& plan, const std::string& gpu) {
  return emit_plan(problem_of(graph), gpu_named(gpu), plan.empty() ? ranked_plans(graph, gpu).at(0) : plan);
}

std::vector<Dim> first_dims(const Graph& graph) {
  std::vector<Dim> dims;
  for (const auto& [symbol, values] : graph.dims()) dims.push_back({symbol, values.front()});
  return dims;
}

std::vector<std::vector<double>> outputs_of(Trial& trial, const Graph& graph) {
  const GraphDef& def = GraphAccess::def(graph);
  std::vector<std::vector<double>> outputs;
  for (std::size_t i = 0; i < def.tensors.size(); ++i) {
    if (def.tensors[i].is_output) outputs.push_back(trial.read(def.tensor_names[i]));
  }
  return outputs;
}

int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atoi(text) : otherwise;
}

void check_on_gpu(const std::vector<KernelCase>& cases, const std::string& profile) {
  const bool runs = has_gpu();
  const Session session({.gpu = runs ? "" : "h100", .mode = Mode::own});
  check_each(cases, [&](const KernelCase& one) {
    // The full name holds the knobs that the engine derived for the profile.
    const Plan plan = session.plan(
        one.graph, {profile.empty() ? one.plan : emit_for(one.graph, one.plan, profile).variant.name});
    const std::string name = SessionAccess::record(plan, first_dims(one.graph))->variant.name;
    if (!runs) return std::string();
    const Watchdog watchdog(fmt::format("{} {}", one.graph.name(), name));
    const Verdict verdict = Trial(one.graph, first_dims(one.graph), one.options).check(plan);
    return verdict.passed ? std::string() : fmt::format("{}: {}", name, verdict.message);
  });
}

void check_compiles(const std::vector<KernelCase>& cases, const std::string& gpu) {
  check_each(cases, [&](const KernelCase& one) {
    const EmittedPlan plan = emit_for(one.graph, one.plan, gpu);
    std::string faults;
    for (const KernelSource& source : plan.sources) {
      const Compilation result = compile(source);
      faults += join(result.warnings, "\n");
      if (result.kernel.spill_bytes > 0)
        faults += fmt::format("{} spills {} bytes", plan.variant.name, result.kernel.spill_bytes);
    }
    return faults;
  });
}

std::vector<std::string> ranked_plans(const Graph& graph, const std::string& gpu) {
  std::vector<std::string> names;
  for (const auto& candidate :
       Session({.gpu = gpu, .mode = Mode::own}).explain(graph, first_dims(graph)).plans)
    names.push_back(candidate.plan);
  return names;
}

Choice first_choice(const Graph& graph, const std::string& gpu) {
  return Choice::parse(ranked_plans(graph, gpu).at(0));
}

std::vector<std::string> unproven_plans(const Graph& graph, const std::string& gpu) {
  const Request request(graph, "");
  std::vector<std::string> names;
  for (const PlanSpec& plan :
       rank_plans(partition(request.problem()), gpu_named(gpu), request.ranges(0), Mode::own).unproven)
    names.push_back(plan.name());
  return names;
}

std::set<std::string> offered_gemms(const std::string& layout, const EpilogueMaker& epilogue) {
  std::set<std::string> plans;
  for (const int m : {8, 16, 32, 64, 128, 256, 512, 1024, 8192}) {
    for (const auto& [n, k] :
         {std::pair{16, 4096}, {256, 128}, {1024, 8192}, {4104, 520}, {6144, 4096}, {28672, 512}}) {
      const auto ranked = ranked_plans(gemm_graph(
          {.m = m, .n = n, .k = k, .layout = layout, .epilogue = epilogue ? epilogue(m, n) : nullptr}));
      plans.insert(ranked.begin(), ranked.end());
    }
  }
  return plans;
}

}  // namespace kiln::test
