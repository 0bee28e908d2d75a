// What a session and its plans share, and the calls that open a session and list, clear and explain plans.
#include "api/session/session.h"
#include <algorithm>
#include <cstdlib>
#include "api/session/plan.h"
#include "api/session/resolve.h"
#include "jit/engines/emit.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"
#include "kernel_src/embedded.h"
#include "kiln/session.h"

namespace kiln {
namespace {

// `given`, else the variable as `parse` reads it, else `otherwise`. An empty variable counts as unset.
template <class T>
T setting(std::optional<T> given, const char* variable, T (*parse)(std::string_view), T otherwise) {
  if (given) return *given;
  const char* text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return otherwise;
  try {
    return parse(text);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", variable, error.what());
  }
}

bool parse_compile(std::string_view name) { return parse_choice(name, "a policy", {"never", "auto"}) != 0; }

}  // namespace

Mode parse_mode(std::string_view name) {
  return static_cast<Mode>(parse_choice(name, "a mode", {"own", "best", "fallback"}));
}

Session::State::State(const SessionOptions& options)
    : opened_with(options),
      log(setting(options.log_level, "KILN_LOG", parse_log_level,
                  options.log_sink ? LogLevel::warning : LogLevel::off),
          options.log_sink),
      mode(setting(options.mode, "KILN_MODE", parse_mode, Mode::best)),
      may_compile(setting(options.compile, "KILN_COMPILE", parse_compile, true)),
      gpu_is_named(!options.gpu.empty()),
      store(options.cache_dir.empty() ? default_cache_dir() : options.cache_dir, log) {
  if (gpu_is_named) gpu_ = gpu_named(options.gpu);
}

const GpuProfile& Session::State::gpu(int device) {
  const std::lock_guard lock(gpu_mutex_);
  if (gpu_) return *gpu_;
  try {
    gpu_ = machine().profile(machine().ordinal(device));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::device) throw;
    fail(ErrorCode::device, "{}; to compile without a GPU, name one, as in --gpu h100", error.what());
  }
  return *gpu_;
}

std::string_view version() { return KILN_VERSION; }

Session::Session(const SessionOptions& options) : state_(std::make_shared<State>(options)) {}

Session Session::for_device(int device) const {
  Machine& machine = state_->machine();
  const GpuProfile &served = state_->gpu(device), present = machine.profile(machine.ordinal(device));
  if (state_->gpu_is_named ? present.arch == served.arch : present.identity() == served.identity())
    return *this;
  SessionOptions options = state_->opened_with;
  options.gpu.clear();
  Session other(options);
  other.state_->use(machine);
  other.state_->gpu(device);
  return other;
}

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
  const Partition parts = partition(request.problem());
  Ranking ranking = rank_with_timings(*state_, request, parts, bucket, gpu, state_->mode);
  if (const auto pinned = state_->pins.find(request, symbols, gpu)) {
    try {
      const PlanSpec plan = pinned_choice(pinned->pin, parts, request.ranges(bucket), gpu, state_->mode);
      std::erase(ranking.plans, plan);
      ranking.plans.insert(ranking.plans.begin(), plan);
    } catch (const Error& error) {
      ranking.refusals.push_back({"the pin " + pinned->key.hex(), error.what()});
    }
  }
  Explanation explanation;
  for (const PlanSpec& plan : ranking.plans) {
    const Variant variant = emit_plan(parts, gpu, plan).variant;
    const std::vector<Step> steps = request.bind(variant).steps;
    const auto is_taken = [&](const Step& step) { return step.shape.grid[2].evaluate(symbols) != 0; };
    explanation.plans.push_back(
        {variant.name, static_cast<int>(std::count_if(steps.begin(), steps.end(), is_taken))});
  }
  for (const Refusal& refusal : ranking.refusals)
    explanation.declined.push_back({refusal.engine, refusal.reason});
  return explanation;
}

Counters Session::counters() const { return {state_->hits, state_->misses, state_->compiles}; }

}  // namespace kiln
