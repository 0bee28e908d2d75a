// Opens sessions, and lists, clears and explains plans.
#include "kiln/session.h"

#include "api/session/choice.h"
#include "api/session/plan_state.h"
#include "jit/engines/emit.h"
#include "jit/support/fail.h"
#include "kernel_src/embedded.h"

namespace kiln {

std::string_view version() { return KILN_VERSION; }

Session::Session(const SessionOptions& options) : state_(std::make_shared<State>(options)) {}

Plan Session::plan(const Graph& graph, const PlanOptions& options) const {
  return SessionAccess::wrap(std::make_shared<SessionAccess::PlanState>(state_, graph, options));
}

std::vector<PlanInfo> Session::list() const {
  std::vector<PlanInfo> plans;
  list([&](const PlanInfo& plan) { plans.push_back(plan); });
  return plans;
}

void Session::list(const std::function<void(const PlanInfo&)>& visit) const {
  state_->store.for_each_plan([&](const PlanSummary& summary) { visit(SessionAccess::describe(summary)); });
}

std::int64_t Session::clear(const ClearOptions& options) const {
  Removal removal{.all = options.all, .unused_for = options.older_than};
  // Every key is resolved first, so that a mistyped one removes nothing.
  for (const std::string& prefix : options.keys) removal.keys.push_back(state_->store.resolve(prefix));
  if (options.stale) removal.unless_build = build_digest();
  const std::int64_t removed = state_->store.remove(removal);
  state_->recent.clear();
  return removed;
}

CacheContents Session::verify() const {
  Verification found = state_->store.verify();
  return {found.whole.plans, found.whole.timings, found.whole.pins, std::move(found.damage)};
}

CacheContents Session::export_bundle(const std::string& path) const {
  const auto [plans, timings, pins] = state_->store.export_bundle(path);
  return {plans, timings, pins};
}

CacheContents Session::import_bundle(const std::string& path) const {
  const auto [plans, timings, pins] = state_->store.import_bundle(path);
  state_->pins.forget();
  return {plans, timings, pins};
}

Explanation Session::explain(const Graph& graph, List<Dim> dims) const {
  const Request request(graph, "");
  SymbolValues symbols(request.def().symbols.size());
  const std::uint64_t given = SymbolRules(request.def()).assign(dims, symbols);
  for (const Request::Bucketed& axis : request.bucketed()) {
    if ((given >> axis.symbol & 1) == 0) {
      fail(ErrorCode::invalid_argument, "{}: the choice of plan depends on {}, which needs a value",
           graph.name(), request.size_name(axis.size));
    }
  }

  const GpuProfile& gpu = state_->gpu();
  const BucketId bucket = request.bucket(symbols);
  Ranking ranking = rank_with_timings(*state_, request, bucket, gpu);
  if (const auto pinned = state_->pins.find(request, symbols, gpu)) {
    try {
      const std::string name = pinned_choice(pinned->pin, request, bucket, gpu, state_->mode);
      std::erase(ranking.plans, name);
      ranking.plans.insert(ranking.plans.begin(), name);
    } catch (const Error& error) {
      ranking.refusals.push_back({"the pin " + pinned->key.hex(), error.what()});
    }
  }
  Explanation explanation;
  for (const std::string& name : ranking.plans) {
    const Variant variant = emit_plan(request.problem(), gpu, name).variant;
    explanation.plans.push_back({variant.name, static_cast<int>(variant.steps.size())});
  }
  for (const Refusal& refusal : ranking.refusals)
    explanation.declined.push_back({refusal.engine, refusal.reason});
  return explanation;
}

Counters Session::counters() const { return {state_->hits, state_->misses, state_->compiles}; }

}  // namespace kiln
