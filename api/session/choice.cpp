// Finds the pins and the stored timings that hold for this build, this GPU and this bucket.
#include "api/session/choice.h"

#include <algorithm>

#include "heuristics/tuner.h"
#include "jit/engines/emit.h"
#include "jit/engines/engine.h"
#include "jit/launch/vendor.h"

namespace kiln {
namespace {

bool has_library_call(std::string_view plan) {
  return plan.find(engines::cublaslt.name) != std::string::npos;
}

// Each of these makes a timing useless, and none of them fails the job: an engine or a knob that is gone, no
// NVRTC to say which kernels are meant, and no cuBLASLt or another version of it.
bool still_holds(const Timing& timing, SessionState& session, const Problem& problem, const GpuProfile& gpu) {
  try {
    for (const Choice& choice : parse_plan(timing.plan)) {
      if (choice.engine == &engines::cublaslt &&
          choice.knobs["version"] != session.machine().vendor().version())
        return false;
    }
    return timing.candidate == candidate_key(problem, gpu, timing.plan);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::string pinned_choice(const Pin& pin, const Request& request, BucketId bucket, const GpuProfile& gpu,
                          Mode mode) {
  std::string name = emit_plan(request.problem(), gpu, pin.plan).variant.name;
  check_invariance(request.problem(), gpu, mode, name);
  check_cap(request.problem(), gpu, request.ranges(bucket), name);
  return name;
}

Ranking rank_with_timings(SessionState& session, const Request& request, BucketId bucket,
                          const GpuProfile& gpu) {
  Ranking ranking = rank_plans(request.problem(), gpu, request.ranges(bucket), session.mode);
  const std::string bounds = request.bounds(bucket);
  std::vector<Measured> timings;
  for (const Timing& timing : session.store.find_timings(request.problem_key())) {
    if (!timing.lies_in(gpu.name, bounds)) continue;
    const bool competes = has_library_call(timing.plan)
                              ? session.mode == Mode::best
                              : std::count(ranking.plans.begin(), ranking.plans.end(), timing.plan) != 0;
    if (competes && still_holds(timing, session, request.problem(), gpu))
      timings.push_back({timing.plan, timing.sizes, timing.time_us});
  }
  const bool was_served = !ranking.plans.empty();
  ranking.plans = order_by_timings(std::move(ranking.plans), timings);
  if (was_served && ranking.plans.empty())
    ranking.refusals.push_back({"the tuner", "every plan failed to build or gave wrong results"});
  if (std::any_of(ranking.plans.begin(), ranking.plans.end(), has_library_call))
    std::erase_if(ranking.refusals, [](const Refusal& refusal) { return has_library_call(refusal.engine); });
  return ranking;
}

Key candidate_key(const Problem& problem, const GpuProfile& gpu, const std::string& plan) {
  EmittedPlan emitted = emit_plan(problem, gpu, plan);
  PlanRecord record{.variant = std::move(emitted.variant)};
  for (const KernelSource& source : emitted.sources) record.kernels.push_back({.key = kernel_key(source)});
  return candidate_key(record);
}

}  // namespace kiln
