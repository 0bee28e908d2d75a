// Times the candidates that have no stored timing, and lets the timings choose each bucket's plan.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>
#include "kiln/session.h"

namespace kiln::tuning {

// Some candidates of one graph, at one set of sizes.
struct Benchmark {
  std::vector<Dim> dims;
  std::vector<Plan> plans;
  std::optional<Plan> proven;  // one that has passed before: it is compared with, but not timed
  double budget_ms;
};

struct Outcome {
  double time_us;          // infinite if its results are wrong,
  std::string fault = {};  // and then where
};

// Gives an outcome for each of the plans.
using Timer = std::function<std::vector<Outcome>(const Benchmark&)>;

// Checks and times them on the thread's device, with memory and a stream of its own.
std::vector<Outcome> benchmark_on_gpu(const Benchmark& benchmark);

WarmResult tune(const Session& session, List<Graph> graphs, const WarmOptions& options,
                const TuneOptions& tuning, const Timer& timer);

}  // namespace kiln::tuning
