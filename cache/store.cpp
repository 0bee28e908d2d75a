// The on-disk cache of plans, kernels and timings: what each call does, and what becomes of its troubles.
#include "cache/store.h"

#include <cctype>
#include <cstdlib>

#include "cache/database.h"
#include "cache/rows.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// A hit records its time only if the stored one is this old, so that nearly all hits only read.
constexpr std::chrono::seconds use_resolution = std::chrono::hours(1);

// Plans read in one transaction by for_each_plan.
constexpr int page_size = 128;

template <class Unit = std::chrono::seconds>
std::int64_t now() {
  return std::chrono::duration_cast<Unit>(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool environment_trusts_others() {
  const char* trust = std::getenv("KILN_CACHE_TRUST");
  return trust != nullptr && std::string_view(trust) == "everyone";
}

std::vector<std::string> keys_after(sql::Connection& connection, std::string_view after, int most) {
  std::vector<std::string> keys;
  sql::Rows row = connection.query("SELECT key FROM plans WHERE key > ? ORDER BY key LIMIT ?", after, most);
  while (row.next()) {
    // Paging through such an index might never end.
    if (row.bytes(0) <= (keys.empty() ? after : std::string_view(keys.back()))) {
      throw sql::Failure(sql::Failure::Kind::damaged, "its index is out of order");
    }
    keys.push_back(row.text(0));
  }
  return keys;
}

std::int64_t delete_plans(sql::Connection& connection, const Removal& removal) {
  if (removal.all) {
    connection.run_script("DELETE FROM plan_kernels; DELETE FROM kernels; DELETE FROM timings");
    return connection.change("DELETE FROM plans");
  }
  std::int64_t removed = 0;
  for (const Key& key : removal.keys)
    removed += connection.change("DELETE FROM plans WHERE key = ?", key.hex());
  if (removal.unless_build) {
    removed += connection.change("DELETE FROM plans WHERE build IS NOT ?", *removal.unless_build);
  }
  if (removal.unused_for) {
    removed +=
        connection.change("DELETE FROM plans WHERE ? - last_used >= ?", now(), removal.unused_for->count());
  }
  connection.run_script(
      "DELETE FROM plan_kernels WHERE NOT EXISTS (SELECT 1 FROM plans WHERE key = plan);"
      "DELETE FROM kernels WHERE NOT EXISTS (SELECT 1 FROM plan_kernels WHERE kernel = key)");
  return removed;
}

}  // namespace

struct Store::State {
  State(std::string path, Logger log, const StoreOptions& options)
      : folder(std::move(path)),
        compile_patience(options.compile_patience),
        database(Folder(folder, options.trust_others.value_or(environment_trusts_others())), std::move(log),
                 options.busy_patience) {}

  // A transaction for a running job. Returns why it failed.
  std::optional<std::string> serve(Access access, const Database::Work& work) {
    try {
      database.transact(access, work);
      return std::nullopt;
    } catch (const DamagedEntry& damage) {
      report(damage);
      return damage.what();
    } catch (const Error& error) {
      database.warn_once(error.what(), error.what());
      return error.what();
    }
  }

  void report(const DamagedEntry& damage) {
    database.warn_once("damaged entry", fmt::format("in the cache {}, {}; it will be made again when needed",
                                                    database.folder().database_path(), damage.what()));
  }

  void record_use(const Key& key) {
    try {
      database.transact(Access::hint, [&](sql::Connection& connection) {
        connection.change("UPDATE plans SET last_used = ? WHERE key = ?", now(), key.hex());
      });
    } catch (const Error&) {
      // A read-only or busy cache serves hits all the same.
    }
  }

  std::string folder;
  std::chrono::milliseconds compile_patience;
  Database database;
};

Store::Store(std::string folder, Logger log, const StoreOptions& options)
    : state_(std::make_unique<State>(std::move(folder), std::move(log), options)) {}

Store::~Store() = default;

const std::string& Store::folder() const { return state_->folder; }

std::optional<PlanRecord> Store::find_plan(const Key& key) {
  std::optional<StoredPlan> stored;
  state_->serve(Access::read, [&](sql::Connection& connection) { stored = read_plan(connection, key); });
  if (!stored) return std::nullopt;
  if (stored->last_used <= now() - use_resolution.count()) state_->record_use(key);
  return std::move(stored->plan);
}

std::optional<Kernel> Store::find_kernel(const Key& key) {
  std::optional<Kernel> kernel;
  state_->serve(Access::read, [&](sql::Connection& connection) { kernel = read_kernel(connection, key); });
  return kernel;
}

std::optional<std::string> Store::put_plan(const PlanRecord& plan) {
  return state_->serve(Access::create,
                       [&](sql::Connection& connection) { write_plan(connection, plan, now()); });
}

std::optional<std::string> Store::put_timing(const Timing& timing) {
  return state_->serve(Access::create, [&](sql::Connection& connection) {
    write_timing(connection, timing, now<std::chrono::microseconds>());
  });
}

CompileLock Store::lock(const Key& key) {
  return state_->database.folder().lock(key, state_->compile_patience);
}

void Store::for_each_plan(const std::function<void(const PlanSummary&)>& visit) {
  for (std::string after;;) {
    std::vector<std::string> keys;
    std::vector<PlanSummary> page;
    std::optional<DamagedEntry> damage;
    const bool exists = state_->database.transact(Access::read, [&](sql::Connection& connection) {
      keys = keys_after(connection, after, page_size);
      page.clear();
      for (const std::string& key : keys) {
        try {
          if (auto plan = read_summary(connection, key)) page.push_back(std::move(*plan));
        } catch (const DamagedEntry& entry) {
          damage = entry;
        }
      }
    });
    if (!exists) return;
    if (damage) state_->report(*damage);
    for (const PlanSummary& plan : page) visit(plan);
    if (keys.size() < page_size) return;
    after = keys.back();
  }
}

std::optional<PlanSummary> Store::summary(const Key& key) {
  std::optional<PlanSummary> plan;
  try {
    state_->database.transact(
        Access::read, [&](sql::Connection& connection) { plan = read_summary(connection, key.hex()); });
  } catch (const DamagedEntry& damage) {
    state_->report(damage);
  }
  return plan;
}

std::vector<Timing> Store::timings(const Key& problem) {
  StoredTimings stored;
  state_->database.transact(Access::read,
                            [&](sql::Connection& connection) { stored = read_timings(connection, problem); });
  if (stored.damage) state_->report(*stored.damage);
  return std::move(stored.whole);
}

Key Store::resolve(std::string_view prefix) {
  std::string digits(prefix);
  for (char& digit : digits) digit = static_cast<char>(std::tolower(static_cast<unsigned char>(digit)));
  if (digits.empty() || digits.size() > 32 ||
      digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail(ErrorCode::invalid_argument, "{} is not a plan's key, which is up to 32 hexadecimal digits",
         quote(prefix));
  }
  std::vector<Key> matches;
  state_->database.transact(Access::read, [&](sql::Connection& connection) {
    matches.clear();
    sql::Rows row = connection.query("SELECT key FROM plans WHERE key >= ? AND key < ? ORDER BY key LIMIT 2",
                                     digits, digits + "g");
    while (row.next()) {
      if (const auto key = Key::from_hex(row.bytes(0))) matches.push_back(*key);
    }
  });
  if (matches.empty())
    fail(ErrorCode::invalid_argument, "no cached plan has a key that starts with {}", prefix);
  if (matches.size() > 1) {
    fail(ErrorCode::invalid_argument,
         "several plans have keys that start with {}, such as {} and {}; give more digits", prefix,
         matches[0].hex(), matches[1].hex());
  }
  return matches[0];
}

std::int64_t Store::remove(const Removal& removal) {
  std::int64_t removed = 0;
  const bool exists = state_->database.transact(
      Access::change, [&](sql::Connection& connection) { removed = delete_plans(connection, removal); });
  return exists ? removed : 0;
}

}  // namespace kiln
