// Moving plans and timings between the database and the shelves that other machines use.
#include <algorithm>

#include "cache/local/eviction.h"
#include "cache/tiers.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

using Kind = RemoteBackend::Kind;

// Listing a network folder is slow, so its size is checked once for about this part of the cap stored.
constexpr std::uint64_t checks_per_cap = 32;

void append_timings(sql::Connection& connection, const Key& problem, std::vector<Entry>& entries) {
  const Found<StoredTiming> found = read_timings(connection, problem);
  entries.insert(entries.end(), found.whole.begin(), found.whole.end());
  if (found.damage) throw DamagedEntry(*found.damage);
}

}  // namespace

void Tiers::fetch(RemoteBackend& shelf, Kind kind, const Key& key, const Work& work) {
  guard(shelf.name(), [&] {
    const std::optional<std::string> image = shelf.get(kind, key);
    if (!image) return;
    try {
      Bundle(key.hex(), *image).read(work);
    } catch (const Error& error) {
      throw DamagedEntry("entry", key.hex(), error.what());
    }
  });
}

std::optional<PlanRecord> Tiers::pull_plan(RemoteBackend& shelf, const Key& key, std::int64_t last_used) {
  std::optional<StoredPlan> stored;
  fetch(shelf, Kind::plans, key, [&](sql::Connection& connection) {
    stored = read_plan(connection, key);
    if (!stored) throw DamagedEntry("plan", key.hex(), "its bundle does not hold it");
  });
  if (!stored) return std::nullopt;
  keep({StoredPlan{stored->plan, last_used}});
  pull_timings(shelf, stored->plan.problem);
  return std::move(stored->plan);
}

void Tiers::pull_timings(RemoteBackend& shelf, const Key& problem) {
  std::vector<Entry> timings;
  fetch(shelf, Kind::timings, problem,
        [&](sql::Connection& connection) { append_timings(connection, problem, timings); });
  if (!timings.empty()) keep(timings);
}

void Tiers::pull_shared() {
  if (!shared) return;
  shared->for_each(Kind::plans, [&](const SharedFolder::File& file) {
    std::optional<std::int64_t> last_used;
    database.transact(Access::read,
                      [&](sql::Connection& connection) { last_used = read_last_use(connection, file.key); });
    if (!last_used) {
      pull_plan(*shared, file.key, file.last_used);
    } else if (*last_used < file.last_used) {
      database.transact(Access::change, [&](sql::Connection& connection) {
        write_last_use(connection, file.key, file.last_used);
      });
    }
  });
  shared->for_each(Kind::timings, [&](const SharedFolder::File& file) { pull_timings(*shared, file.key); });
}

Tiers::Trouble Tiers::on_each_shelf(const std::function<void(RemoteBackend&)>& work) {
  if (remote) guard(remote->name(), [&] { work(*remote); });
  return shared ? guard(shared->name(), [&] { work(*shared); }) : std::nullopt;
}

Tiers::Trouble Tiers::push_plan(const PlanRecord& plan, bool only_if_missing) {
  return on_each_shelf([&](RemoteBackend& shelf) {
    if (only_if_missing && shelf.has(Kind::plans, plan.key)) return;
    const std::string bundle = pack({StoredPlan{plan, since_1970()}});
    shelf.put(Kind::plans, plan.key, bundle);
    if (&shelf == remote.get()) {
      // The server evicts each key by itself. In a folder, nothing would say when a kernel may go.
      for (const Kernel& kernel : plan.kernels) shelf.put(Kind::kernels, kernel.key, pack({kernel}));
    } else if (const std::uint64_t cap = *options.max_bytes; cap > 0) {
      // The key is as good as a random number, and hosts need no count in common.
      if (plan.key.low % (cap / checks_per_cap + 1) < bundle.size()) trim_shared(plan.key);
    }
  });
}

// Two machines that do this at once may each drop the other's new timing, until that one does it again.
Tiers::Trouble Tiers::push_timings(const Key& problem) {
  return on_each_shelf([&](RemoteBackend& shelf) {
    pull_timings(shelf, problem);
    std::vector<Entry> timings;
    serve(Access::read, [&](sql::Connection& connection) { append_timings(connection, problem, timings); });
    if (!timings.empty()) shelf.put(Kind::timings, problem, pack(timings));
  });
}

void Tiers::trim_shared(const Key& newest) {
  std::vector<SharedFolder::File> files;
  std::int64_t bytes = 0;
  shared->for_each(Kind::plans, [&](const SharedFolder::File& file) {
    if (file.key != newest) files.push_back(file);
    bytes += file.bytes;
  });
  if (bytes <= *options.max_bytes) return;
  std::sort(files.begin(), files.end(),
            [](const auto& a, const auto& b) { return a.last_used < b.last_used; });
  const std::set<std::string> pinned = pin_keys();
  for (const SharedFolder::File& file : files) {
    if (bytes <= low_water(*options.max_bytes)) return;
    std::optional<PlanSummary> plan;
    if (!pinned.empty()) {
      fetch(*shared, Kind::plans, file.key,
            [&](sql::Connection& connection) { plan = read_summary(connection, file.key.hex()); });
    }
    if (plan && pinned.contains(plan->pin)) continue;
    shared->erase(Kind::plans, file.key);
    bytes -= file.bytes;
    warn_if_thrashing(file.last_used);
  }
}

}  // namespace kiln
