// The calls that serve a running job.
#include "cache/store.h"

#include "cache/settings.h"
#include "cache/tiers.h"
#include "kiln/error.h"

namespace kiln {
namespace {

void record_use(Tiers& tiers, const Key& key) {
  if (tiers.shared) tiers.shared->record_use(key);
  try {
    tiers.database.transact(
        Access::hint, [&](sql::Connection& connection) { write_last_use(connection, key, since_1970()); });
  } catch (const Error&) {
    // A read-only or busy cache serves hits all the same.
  }
}

}  // namespace

Store::Store(std::string folder, Logger log, const StoreOptions& options)
    : tiers_(std::make_unique<Tiers>(std::move(folder), std::move(log), with_environment(options))) {}

Store::~Store() = default;

const std::string& Store::folder() const { return tiers_->folder; }

std::optional<PlanRecord> Store::find_plan(const Key& key) {
  std::optional<StoredPlan> stored;
  const Tiers::Work read = [&](sql::Connection& connection) { stored = read_plan(connection, key); };
  tiers_->serve(Access::read, read);
  if (stored && stored->last_used <= since_1970() - use_resolution.count()) record_use(*tiers_, key);
  for (Bundle& layer : tiers_->layers) {
    if (!stored) tiers_->guard(layer.name(), [&] { layer.read(read); });
  }
  if (stored) return std::move(stored->plan);
  for (RemoteBackend* shelf : tiers_->shelves) {
    if (auto plan = tiers_->pull_plan(*shelf, key, since_1970())) {
      if (tiers_->shared) tiers_->shared->record_use(key);
      return plan;
    }
  }
  return std::nullopt;
}

std::optional<Kernel> Store::find_kernel(const Key& key) {
  std::optional<Kernel> kernel;
  const auto read = [&](sql::Connection& connection) {
    return (kernel = read_kernel(connection, key)).has_value();
  };
  tiers_->search(read);
  if (!kernel && tiers_->remote) tiers_->fetch(*tiers_->remote, RemoteBackend::Kind::kernels, key, read);
  return kernel;
}

std::vector<Timing> Store::find_timings(const Key& problem) {
  std::vector<Timing> found;
  tiers_->guard(tiers_->database.folder().database_path(), [&] { found = timings(problem); });
  return found;
}

std::optional<std::string> Store::put_plan(const PlanRecord& plan) {
  const Tiers::Trouble here = tiers_->keep({StoredPlan{plan, since_1970()}});
  const Tiers::Trouble elsewhere = tiers_->push_plan(plan, false);
  return here ? here : elsewhere;
}

std::optional<std::string> Store::put_timing(const Timing& timing) {
  // It replaces any other, even one from a machine whose clock is ahead.
  const Tiers::Trouble here = tiers_->serve(Access::create, [&](sql::Connection& connection) {
    write_timing(connection, timing, since_1970<std::chrono::microseconds>());
  });
  return here ? here : tiers_->push_timings(timing.problem);
}

std::optional<std::string> Store::share(const PlanRecord& plan) {
  if (tiers_->shelves.empty()) return std::nullopt;
  bool is_here = false;
  tiers_->search(
      [&](sql::Connection& connection) { return is_here = read_last_use(connection, plan.key).has_value(); });
  return is_here ? tiers_->push_plan(plan, true) : put_plan(plan);
}

std::vector<Pin> Store::pins() { return tiers_->pins(); }

CompileLock Store::lock(const Key& key) {
  return tiers_->database.folder().lock(key, tiers_->options.compile_patience);
}

}  // namespace kiln
