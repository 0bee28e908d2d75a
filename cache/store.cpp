// Tiered lookup, in which storage errors become warnings, and the commands that maintain the tiers.
#include "cache/store.h"

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/FileSystem.h>
#include <sys/resource.h>

#include <algorithm>
#include <map>

#include "cache/remote/redis.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Damage = std::optional<DamagedEntry>;

// A hit records its time only if the stored one is this old, so that nearly all hits only read.
constexpr std::chrono::seconds use_resolution = std::chrono::hours(1);

// Plans read in one transaction by for_each_plan.
constexpr int plans_per_read = 128;

// Listing a network folder is slow, so its size is checked about this often for each cap's worth stored.
constexpr std::uint64_t checks_per_cap = 32;

// The host needs descriptors too.
std::size_t most_open_layers() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur / 4;
}

void append_timings(sql::Connection& connection, const Key& problem, std::vector<Entry>& entries) {
  const Found<StoredTiming> found = read_timings(connection, problem);
  entries.insert(entries.end(), found.intact.begin(), found.intact.end());
  if (found.damage) throw DamagedEntry(*found.damage);
}

std::string key_digits(std::string_view prefix, std::string_view noun) {
  std::string digits = llvm::StringRef(prefix).lower();
  if (digits.empty() || digits.size() > 32 ||
      digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail(ErrorCode::invalid_argument, "{} is not a {}'s key, which is up to 32 hexadecimal digits",
         quote(prefix), noun);
  }
  return digits;
}

Key only_match(const std::set<Key>& matches, std::string_view prefix, std::string_view noun) {
  if (matches.empty())
    fail(ErrorCode::invalid_argument, "no cached {} has a key that starts with {}", noun, prefix);
  if (matches.size() > 1) {
    fail(ErrorCode::invalid_argument,
         "several {}s have keys that start with {}, such as {} and {}; give more digits", noun, prefix,
         matches.begin()->hex(), matches.rbegin()->hex());
  }
  return *matches.begin();
}

}  // namespace

Store::Store(std::string folder, Logger log, const StoreOptions& options)
    : folder_(std::move(folder)),
      options_(with_environment(options)),
      home_(folder_, *options_.trust_others),
      shared_(!home_.path().empty() && (options_.shared ? *options_.shared : home_.is_shared())
                  ? std::make_unique<SharedFolder>(home_)
                  : nullptr),
      redis_(options_.remote->empty()
                 ? nullptr
                 : redis_backend(RedisAddress::parse(*options_.remote), options_.remote_timeout)),
      database_(shared_ ? home_.on_this_host(*options_.temporary) : home_, std::move(log),
                options_.busy_timeout) {
  if (shared_) backends_.push_back(shared_.get());
  if (redis_) backends_.push_back(redis_.get());
  const auto add_layer = [&](const std::string& path, FileKind kind) {
    const StoreError error = guard(path, [&] {
      home_.check_owners_up_from(path);
      layers_.emplace_back(path, kind);
      if (layers_.size() > most_open_layers()) layers_.back().close();
    });
    if (error) layer_errors_.push_back(*error);
  };
  if (shared_ && llvm::sys::fs::exists(home_.database_path()))
    add_layer(home_.database_path(), FileKind::cache);
  for (const std::string& layer : *options_.layers) {
    for (const std::string& path : bundles_at(resolve_path(layer))) add_layer(path, FileKind::bundle);
  }
}

// Calls of a running job.

std::optional<PlanRecord> Store::find_plan(const Key& key) {
  std::optional<StoredPlan> stored;
  const sql::Work read = [&](sql::Connection& connection) { stored = read_plan(connection, key); };
  try_transact(Access::read, read);
  if (stored && stored->last_used <= since_1970() - use_resolution.count()) record_use(key);
  for (Bundle& layer : layers_) {
    if (!stored) guard(layer.name(), [&] { layer.read(read); });
  }
  if (stored) return std::move(stored->plan);
  for (RemoteBackend* backend : backends_) {
    if (auto plan = pull_plan(*backend, key, since_1970())) {
      if (shared_) shared_->record_use(key);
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
  search(read);
  if (!kernel && redis_) fetch(*redis_, Kind::kernels, key, read);
  return kernel;
}

std::vector<Timing> Store::find_timings(const Key& problem) {
  std::vector<Timing> found;
  guard(database_.folder().database_path(), [&] { found = timings(problem); });
  return found;
}

StoreError Store::put_plan(const PlanRecord& plan) {
  const StoreError local = insert({StoredPlan{plan, since_1970()}});
  const StoreError remote = push_plan(plan, false);
  return local ? local : remote;
}

StoreError Store::put_timing(const Timing& timing) {
  // It replaces any other, even one from a machine whose clock is ahead.
  const StoreError local = try_transact(Access::create, [&](sql::Connection& connection) {
    write_timing(connection, timing, since_1970<std::chrono::microseconds>());
  });
  return local ? local : push_timings(timing.problem);
}

StoreError Store::share(const PlanRecord& plan) {
  if (backends_.empty()) return std::nullopt;
  bool is_local = false;
  search([&](sql::Connection& connection) {
    return is_local = read_last_use(connection, plan.key).has_value();
  });
  return is_local ? push_plan(plan, true) : put_plan(plan);
}

std::vector<Pin> Store::pins() {
  std::vector<Pin> all;
  gather_pins(all);
  return all;
}

StoreError Store::gather_pins(std::vector<Pin>& all) {
  const auto gather = [&](sql::Connection& connection) {
    Found<Pin> found = read_pins(connection);
    std::move(found.intact.begin(), found.intact.end(), std::back_inserter(all));
    if (found.damage) throw DamagedEntry(*found.damage);
    return false;
  };
  search(gather);
  StoreError error;
  const auto read = [&](const SharedFolder::File& file) {
    if (StoreError failure = fetch(*shared_, Kind::pins, file.key, gather)) error = failure;
  };
  if (shared_) {
    if (StoreError failure = guard(shared_->name(), [&] { shared_->for_each(Kind::pins, read); }))
      error = failure;
  }
  // Ties are broken by contents, so that all processes agree.
  std::sort(all.begin(), all.end(), [](const Pin& a, const Pin& b) {
    return std::tie(b.made, a.graph, a.gpu, a.sizes, a.plan) <
           std::tie(a.made, b.graph, b.gpu, b.sizes, b.plan);
  });
  std::set<Key> seen;
  std::erase_if(all, [&](const Pin& pin) { return !seen.insert(pin.key()).second; });
  return error;
}

CompileLock Store::lock(const Key& key) { return database_.folder().lock(key, options_.compile_timeout); }

// Commands.

void Store::for_each_plan(const std::function<void(const PlanSummary&)>& visit) {
  pull_shared();
  const std::set<std::string> pins = pin_keys();
  for (std::optional<std::string> after = ""; after;) {
    std::map<std::string, PlanSummary> plans;
    // `plans` is complete only up to the least key at which a file that has more left off.
    std::optional<std::string> last;
    read_all([&](sql::Connection& connection) {
      Damage damage;
      const std::vector<std::string> keys = read_plan_keys(connection, *after, plans_per_read);
      if (keys.size() == plans_per_read && (!last || keys.back() < *last)) last = keys.back();
      for (const std::string& key : keys) {
        try {
          if (auto plan = read_summary(connection, key)) plans.emplace(key, std::move(*plan));
        } catch (const DamagedEntry& entry) {
          damage = entry;
        }
      }
      return damage;
    });
    for (auto& [key, plan] : plans) {
      if (last && key > *last) break;
      complete(plan, pins);
      visit(plan);
    }
    after = last;
  }
}

std::optional<PlanSummary> Store::summary(const Key& key) {
  std::optional<PlanSummary> plan;
  read_all([&](sql::Connection& connection) {
    if (!plan) plan = read_summary(connection, key.hex());
    return Damage();
  });
  if (plan) complete(*plan, plan->pin.empty() ? std::set<std::string>() : pin_keys());
  return plan;
}

std::vector<Timing> Store::timings(const Key& problem) {
  for (RemoteBackend* backend : backends_) pull_timings(*backend, problem);
  return local_timings(problem);
}

Key Store::resolve(std::string_view prefix) {
  const std::string digits = key_digits(prefix, "plan");
  pull_shared();
  std::set<Key> matches;
  read_all([&](sql::Connection& connection) {
    sql::Rows row = connection.query("SELECT key FROM plans WHERE key >= ? AND key < ? ORDER BY key LIMIT 2",
                                     digits, digits + "g");
    while (row.next()) {
      if (const auto key = Key::from_hex(row.bytes(0))) matches.insert(*key);
    }
    return Damage();
  });
  return only_match(matches, prefix, "plan");
}

Key Store::resolve_pin(std::string_view prefix) {
  const std::string digits = key_digits(prefix, "pin");
  // A damaged pin is not listed, but its warning gives its whole key.
  if (const auto key = Key::from_hex(digits)) return *key;
  std::set<Key> matches;
  for (const Pin& pin : pins()) {
    if (pin.key().hex().starts_with(digits)) matches.insert(pin.key());
  }
  return only_match(matches, prefix, "pin");
}

std::int64_t Store::remove(const Removal& removal) {
  carry_over();
  if (!removal.all) pull_shared();
  std::vector<std::string> keys;
  try {
    if (!database_.transact(Access::change,
                            [&](auto& connection) { keys = delete_plans(connection, removal); }))
      keys.clear();
  } catch (const DiskFull&) {
    if (!removal.all) throw;
    keys = start_afresh();
  }
  if (!shared_) return std::ssize(keys);

  std::set<std::string> removed(keys.begin(), keys.end());
  shared_->for_each(Kind::plans, [&](const SharedFolder::File& file) {
    if (removal.all) removed.insert(file.key.hex());
    if (removed.contains(file.key.hex())) shared_->erase(Kind::plans, file.key);
  });
  if (removal.all)
    shared_->for_each(Kind::timings, [&](const auto& file) { shared_->erase(Kind::timings, file.key); });
  return std::ssize(removed);
}

std::int64_t Store::change_pins(const std::vector<Pin>& added, const std::vector<Key>& removed) {
  if (!removed.empty()) carry_over();
  std::int64_t count = 0;
  // No host's database has a copy, which a removal would not reach.
  if (shared_) {
    for (const Pin& pin : added) shared_->put(Kind::pins, pin.key(), pack({pin}));
    for (const Key& key : removed) count += shared_->erase(Kind::pins, key) ? 1 : 0;
    return count;
  }
  database_.transact(added.empty() ? Access::change : Access::create, [&](sql::Connection& connection) {
    count = 0;
    for (const Pin& pin : added) write_pin(connection, pin);
    for (const Key& key : removed) count += connection.change("DELETE FROM pins WHERE key = ?", key.hex());
  });
  return count;
}

// The database and the layers.

StoreError Store::guard(const std::string& place, const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const DamagedEntry& damage) {
    warn_of_damage(place, damage);
    return damage.what();
  } catch (const Error& error) {
    // The shared folder's messages name its many files.
    database_.warn_once(shared_ && place == shared_->name() ? place : error.what(), error.what());
    return error.what();
  }
}

void Store::warn_of_damage(const std::string& place, const DamagedEntry& damage) {
  database_.warn_once("damage in " + place,
                      fmt::format("in the cache {}, {}; Kiln goes on without it", place, damage.what()));
}

TableFile Store::database_file(Access access) {
  return {database_.folder().database_path(),
          [=, this](const sql::Work& work) { database_.transact(access, work); }};
}

StoreError Store::try_transact(Access access, const sql::Work& work) {
  return guard(database_.folder().database_path(), [&] { database_.transact(access, work); });
}

void Store::search(const std::function<bool(sql::Connection&)>& found) {
  bool done = false;
  const sql::Work work = [&](sql::Connection& connection) { done = found(connection); };
  try_transact(Access::read, work);
  for (Bundle& layer : layers_) {
    if (!done) guard(layer.name(), [&] { layer.read(work); });
  }
}

void Store::read_all(const std::function<Damage(sql::Connection&)>& read) {
  Damage damage;
  const sql::Work work = [&](sql::Connection& connection) {
    try {
      damage = read(connection);
    } catch (const DamagedEntry& entry) {
      damage = entry;
    }
  };
  database_.transact(Access::read, work);
  if (damage) warn_of_damage(database_.folder().database_path(), *damage);
  for (Bundle& layer : layers_) {
    if (!guard(layer.name(), [&] { layer.read(work); }) && damage) warn_of_damage(layer.name(), *damage);
  }
}

std::vector<Timing> Store::local_timings(const Key& problem) {
  std::vector<StoredTiming> stored;
  read_all([&](sql::Connection& connection) {
    const Found<StoredTiming> found = read_timings(connection, problem);
    stored.insert(stored.end(), found.intact.begin(), found.intact.end());
    return found.damage;
  });
  std::stable_sort(stored.begin(), stored.end(),
                   [](const auto& a, const auto& b) { return a.measured < b.measured; });
  std::vector<Timing> timings;
  for (const StoredTiming& each : stored) {
    std::erase_if(timings, [&](const Timing& older) { return each.timing.repeats(older); });
    timings.push_back(each.timing);
  }
  return timings;
}

void Store::complete(PlanSummary& plan, const std::set<std::string>& pins) {
  if (!pins.contains(plan.pin)) plan.pin.clear();
  if (!layers_.empty()) plan.take_times(local_timings(plan.problem));
}

std::set<std::string> Store::pin_keys() {
  std::set<std::string> keys;
  for (const Pin& pin : pins()) keys.insert(pin.key().hex());
  return keys;
}

void Store::record_use(const Key& key) {
  if (shared_) shared_->record_use(key);
  try {
    database_.transact(Access::hint,
                       [&](auto& connection) { write_last_use(connection, key, since_1970()); });
  } catch (const Error&) {
    // A read-only or busy cache serves hits all the same.
  }
}

// The size cap.

StoreError Store::insert(const std::vector<Entry>& entries) {
  const std::int64_t max_bytes = *options_.max_bytes;
  bool is_full = false;
  StoreError error = try_transact(Access::create, [&](sql::Connection& connection) {
    for (const Entry& entry : entries) merge(connection, entry);
    is_full = max_bytes > 0 && used_bytes(connection) > max_bytes;
  });
  if (error || !is_full) return error;

  std::set<std::string> kept = pin_keys();
  for (const Entry& entry : entries) {
    if (const auto* stored = std::get_if<StoredPlan>(&entry)) kept.insert(stored->plan.key.hex());
  }
  std::int64_t last_use = 0;
  try_transact(Access::change, [&](auto& connection) { last_use = evict(connection, max_bytes, kept); });
  note_eviction(last_use);
  return std::nullopt;
}

void Store::evict_shared(const Key& newest) {
  const std::set<std::string> pinned = pin_keys();
  note_eviction(shared_->evict(*options_.max_bytes, [&](const Key& key) {
    std::optional<PlanSummary> plan;
    if (!pinned.empty())
      fetch(*shared_, Kind::plans, key,
            [&](auto& connection) { plan = read_summary(connection, key.hex()); });
    return key == newest || (plan && pinned.contains(plan->pin));
  }));
}

void Store::note_eviction(std::int64_t last_use) {
  if (last_use != 0) has_evicted_ = true;
  if (last_use <= since_1970() - use_resolution.count()) return;
  database_.warn_once(
      "thrashing", fmt::format("the cache {} is at its cap of {} MiB, and is dropping plans that were used "
                               "within the last hour; raise KILN_CACHE_MAX_SIZE",
                               folder_, *options_.max_bytes >> 20));
}

// Remote backends.

StoreError Store::fetch(RemoteBackend& backend, Kind kind, const Key& key, const sql::Work& work) {
  return guard(backend.name(), [&] {
    const std::optional<std::string> image = backend.get(kind, key);
    if (!image) return;
    try {
      Bundle(key.hex(), *image).read(work);
    } catch (const Error& error) {
      throw DamagedEntry("entry", key.hex(), error.what());
    }
  });
}

std::optional<PlanRecord> Store::pull_plan(RemoteBackend& backend, const Key& key, std::int64_t last_used) {
  std::optional<StoredPlan> stored;
  fetch(backend, Kind::plans, key, [&](sql::Connection& connection) {
    stored = read_plan(connection, key);
    if (!stored) throw DamagedEntry("plan", key.hex(), "its bundle does not hold it");
  });
  if (!stored) return std::nullopt;
  insert({StoredPlan{stored->plan, last_used}});
  pull_timings(backend, stored->plan.problem);
  return std::move(stored->plan);
}

StoreError Store::pull_timings(RemoteBackend& backend, const Key& problem) {
  std::vector<Entry> timings;
  const StoreError remote = fetch(backend, Kind::timings, problem,
                                  [&](auto& connection) { append_timings(connection, problem, timings); });
  const StoreError local = timings.empty() ? std::nullopt : insert(timings);
  return remote ? remote : local;
}

StoreError Store::pull_shared() {
  if (!shared_) return std::nullopt;
  const auto last_use = [&](const Key& key) {
    std::optional<std::int64_t> time;
    database_.transact(Access::read, [&](auto& connection) { time = read_last_use(connection, key); });
    return time;
  };
  std::vector<Key> plans;
  shared_->for_each(Kind::plans, [&](const SharedFolder::File& file) {
    plans.push_back(file.key);
    const std::optional<std::int64_t> last_used = last_use(file.key);
    if (!last_used) {
      pull_plan(*shared_, file.key, file.last_used);
    } else if (*last_used < file.last_used) {
      database_.transact(Access::change,
                         [&](auto& connection) { write_last_use(connection, file.key, file.last_used); });
    }
  });
  StoreError error;
  shared_->for_each(Kind::timings, [&](const SharedFolder::File& file) {
    if (StoreError failure = pull_timings(*shared_, file.key)) error = failure;
  });
  // Only now, because one copy may evict another.
  for (const Key& key : plans) {
    if (!last_use(key)) return fmt::format("plan {} could not be copied from {}", key.hex(), shared_->name());
  }
  return error;
}

StoreError Store::on_each_backend(const std::function<void(RemoteBackend&)>& work) {
  if (redis_) guard(redis_->name(), [&] { work(*redis_); });
  return shared_ ? guard(shared_->name(), [&] { work(*shared_); }) : std::nullopt;
}

StoreError Store::push_plan(const PlanRecord& plan, bool only_if_missing) {
  return on_each_backend([&](RemoteBackend& backend) {
    if (only_if_missing && backend.has(Kind::plans, plan.key)) return;
    const std::string bundle = pack({StoredPlan{plan, since_1970()}});
    backend.put(Kind::plans, plan.key, bundle);
    if (&backend == redis_.get()) {
      // The server evicts each key by itself. In a folder, nothing would say when a kernel may go.
      for (const Kernel& kernel : plan.kernels) backend.put(Kind::kernels, kernel.key, pack({kernel}));
    } else if (const std::uint64_t cap = *options_.max_bytes; cap > 0) {
      // The key is as good as a random number, so hosts need no shared counter.
      if (plan.key.low % (cap / checks_per_cap + 1) < bundle.size()) evict_shared(plan.key);
    }
  });
}

// Two machines that do this at once may each drop the other's new timing, until that one does it again.
StoreError Store::push_timings(const Key& problem) {
  return on_each_backend([&](RemoteBackend& backend) {
    pull_timings(backend, problem);
    std::vector<Entry> timings;
    try_transact(Access::read, [&](auto& connection) { append_timings(connection, problem, timings); });
    if (!timings.empty()) backend.put(Kind::timings, problem, pack(timings));
  });
}

}  // namespace kiln
