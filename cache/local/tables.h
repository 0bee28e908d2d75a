// Records as checksummed rows of a cache or a bundle. A Connection must be inside a transaction.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

#include "cache/format/records.h"
#include "cache/local/sqlite.h"

namespace kiln {

// One entry is not what was written. The rest of the file may be intact.
struct DamagedEntry : std::runtime_error {
  DamagedEntry(std::string_view kind, std::string_view key, std::string_view why);
};

struct StoredPlan {
  PlanRecord plan;
  std::int64_t last_used;  // in seconds since 1970, like every `now` here
};

// These throw DamagedEntry.
std::optional<StoredPlan> read_plan(sql::Connection& connection, const Key& key);
std::optional<Kernel> read_kernel(sql::Connection& connection, const Key& key);
std::optional<PlanSummary> read_summary(sql::Connection& connection, std::string_view key);

// The first keys after `after`, in order and as they are stored.
std::vector<std::string> read_plan_keys(sql::Connection& connection, std::string_view after, int most);

// Nothing if there is no such plan. It checks nothing.
std::optional<std::int64_t> read_last_use(sql::Connection& connection, const Key& key);

struct StoredTiming {
  Timing timing;
  std::int64_t measured;  // in microseconds since 1970
};

// These read the row with this number, and throw DamagedEntry.
StoredTiming read_timing(sql::Connection& connection, std::int64_t rowid);
Pin read_pin(sql::Connection& connection, std::int64_t rowid);

template <class Record>
struct Found {
  std::vector<Record> intact;
  std::optional<DamagedEntry> damage;
};
// Oldest first.
Found<StoredTiming> read_timings(sql::Connection& connection, const Key& problem);
Found<Pin> read_pins(sql::Connection& connection);

void write_plan(sql::Connection& connection, const PlanRecord& plan, std::int64_t now);
void write_last_use(sql::Connection& connection, const Key& key, std::int64_t now);
void write_kernel(sql::Connection& connection, const Kernel& kernel);
void write_timing(sql::Connection& connection, const Timing& timing, std::int64_t measured);
void write_pin(sql::Connection& connection, const Pin& pin);

using Entry = std::variant<StoredPlan, Kernel, StoredTiming, Pin>;

// A cache or a bundle. `read` runs its argument in a transaction, unless the file does not exist.
struct TableFile {
  std::string name;
  std::function<void(const sql::Work&)> read;
};

struct Batch {
  std::vector<Entry> intact;  // kernels come inside their plans
  std::vector<DamagedEntry> damage;
};
// Reads a whole file in constant memory. `visit` runs with no lock held.
void for_each_batch(const TableFile& file, const std::function<void(Batch&)>& visit);

struct Tally {
  std::int64_t plans = 0;
  std::int64_t timings = 0;
  std::int64_t pins = 0;

  void count(const Entry& entry) {
    plans += std::holds_alternative<StoredPlan>(entry) ? 1 : 0;
    timings += std::holds_alternative<StoredTiming>(entry) ? 1 : 0;
    pins += std::holds_alternative<Pin>(entry) ? 1 : 0;
  }

  bool operator==(const Tally&) const = default;
};

struct Verification {
  Tally whole;
  std::vector<std::string> damage;  // each names a file, and an entry if the rest of the file can be read
};

// Checks the file's structure and every checksum, and adds what it finds to `result`.
void verify_file(const TableFile& file, Verification& result);

// Merges every entry that can still be read from a damaged file, pins first. `damaged` needs no transaction.
Tally salvage(sql::Connection& damaged, sql::Connection& connection);

// Writes the entry, unless the file has a later form of the same timing or pin.
void merge(sql::Connection& connection, const Entry& entry);

}  // namespace kiln
