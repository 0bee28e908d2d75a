// Records as checksummed rows. Every function runs inside its caller's transaction.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "cache/format/records.h"
#include "cache/local/sqlite.h"

namespace kiln {

// One entry is not what was written. The rest of the file may be whole.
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

// Nothing if there is no such plan. It checks nothing.
std::optional<std::int64_t> read_last_use(sql::Connection& connection, const Key& key);

struct StoredTiming {
  Timing timing;
  std::int64_t measured;  // in microseconds since 1970
};

// These read the row with this number, and throw DamagedEntry.
StoredTiming read_timing(sql::Connection& connection, std::int64_t row_number);
Pin read_pin(sql::Connection& connection, std::int64_t row_number);

template <class Record>
struct Found {
  std::vector<Record> whole;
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

}  // namespace kiln
