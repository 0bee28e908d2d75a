// The inside of sessions and plans, for Kiln's own code.
#include "api/session/access.h"

#include <cmath>

#include "api/session/operations.h"
#include "api/session/plan.h"
#include "api/session/resolve.h"
#include "kernel_src/embedded.h"

namespace kiln {
namespace {

std::optional<double> timed_operations(const PlanSummary& plan) {
  const std::optional<Request> request = stored_request(plan.graph, plan.problem);
  const std::vector<std::int64_t> sizes = parse_sizes(plan.timed_sizes);
  if (!request || std::ssize(sizes) != request->problem().size_count) return std::nullopt;
  return count_operations(request->problem(), sizes);
}

}  // namespace

Session SessionAccess::open(const SessionOptions& options, Machine& machine) {
  Session session(options);
  session.state_->use(machine);
  return session;
}

Store& SessionAccess::store(const Session& session) { return session.state_->store; }
const Logger& SessionAccess::log(const Session& session) { return session.state_->log; }
Mode SessionAccess::mode(const Session& session) { return session.state_->mode; }
const GpuProfile& SessionAccess::gpu(const Session& session) { return session.state_->gpu(); }

std::shared_ptr<const PlanRecord> SessionAccess::record(const Plan& plan, List<Dim> dims) {
  const PlanState& inside = state(plan);
  return resolve(*inside.session, inside.request, inside.signature.rules().read(dims), {}).record;
}

void SessionAccess::record_timing(const Plan& plan, List<Dim> dims, double time_us) {
  const PlanState& inside = state(plan);
  const SymbolValues symbols = inside.signature.rules().read(dims);
  const Resolution found = resolve(*inside.session, inside.request, symbols, {});
  // A timing would let it compete, and it may not have been checked.
  if (PlanSpec::parse(found.record->variant.name).is_unproven()) return;
  const Timing timing{.problem = found.record->problem,
                      .candidate = candidate_key(*found.record),
                      .plan = found.record->variant.name,
                      .sizes = found.request->concrete_sizes(symbols),
                      .gpu = inside.session->gpu().name,
                      .time_us = time_us};
  // A run that was not checked must not clear a plan that the tuner ruled out.
  for (const Timing& stored : inside.session->store.find_timings(timing.problem)) {
    if (timing.repeats(stored) && std::isinf(stored.time_us)) return;
  }
  inside.session->store.put_timing(timing);
}

PlanInfo SessionAccess::describe(const PlanSummary& summary) {
  PlanInfo info{.key = summary.key.hex(),
                .name = summary.name,
                .plan = summary.plan,
                .gpu = summary.gpu,
                .sizes = summary.sizes,
                .time_us = summary.time_us,
                .stale = summary.build != build_digest(),
                .pinned = !summary.pin.empty()};
  if (summary.time_us) {
    if (const auto operations = timed_operations(summary)) info.tflops = *operations / *summary.time_us / 1e6;
    if (summary.runner_up_us) info.margin = *summary.runner_up_us / *summary.time_us - 1;
  }
  for (const PlanSummary::KernelUse& kernel : summary.kernels) {
    info.kernels.push_back(
        {kernel.key.hex(), kernel.bytes, kernel.registers, kernel.spill_bytes, kernel.shared_bytes});
  }
  return info;
}

Plan SessionAccess::wrap(std::shared_ptr<PlanState> state) { return Plan(std::move(state)); }
Launch SessionAccess::wrap(std::unique_ptr<LaunchState> state) { return Launch(std::move(state)); }

}  // namespace kiln
