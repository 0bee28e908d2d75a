// Times the candidates that have no stored timing, and lets the timings choose each bucket's plan.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>
#include "kiln/session.h"

namespace kiln::tuning {

// Some candidates of one graph, at one set of sizes.
struct Race {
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
using Stopwatch = std::function<std::vector<Outcome>(const Race&)>;

// Checks and times them on the thread's device, with memory and a stream of its own.
std::vector<Outcome> race_on_gpu(const Race& race);

WarmResult tune(const Session& session, List<Graph> graphs, const WarmOptions& options,
                const TuneOptions& tuning, const Stopwatch& stopwatch);

}  // namespace kiln::tuning
