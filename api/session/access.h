// The way into sessions and plans for Kiln's own code: the command line, the bindings and the tests.
#pragma once

#include <memory>

#include "cache/store.h"
#include "jit/target/gpu_profile.h"
#include "kiln/session.h"

namespace kiln {

class Machine;

struct SessionAccess {
  // A session on another driver than the system's. The machine must outlive it and its plans.
  static Session open(const SessionOptions& options, Machine& machine);

  static Store& store(const Session& session);
  static const Logger& log(const Session& session);
  static Mode mode(const Session& session);
  // The GPU that was named, or else the one present. Throws Error (device) if there is neither.
  static const GpuProfile& gpu(const Session& session);

  // What serves these sizes, compiled now if need be. It needs no GPU if one is named.
  static std::shared_ptr<const PlanRecord> record(const Plan& plan, List<Dim> dims);
  // Keeps a measurement of that record at these sizes, unless the tuner has ruled it out there. Trouble with
  // storage is only a warning.
  static void record_timing(const Plan& plan, List<Dim> dims, double time_us);

  static PlanInfo describe(const PlanSummary& summary);

  // For api/session and api/tuning; see session.h and plan.h.
  using SessionState = Session::State;
  using PlanState = Plan::State;
  using LaunchState = Launch::State;
  static SessionState& state(const Session& session) { return *session.state_; }
  static const PlanState& state(const Plan& plan) { return *plan.state_; }
  static Plan wrap(std::shared_ptr<PlanState> state);
  static Launch wrap(std::unique_ptr<LaunchState> state);
};

}  // namespace kiln
