// Records as checksummed rows. Every function runs inside its caller's transaction.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "cache/records.h"
#include "cache/sqlite.h"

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

struct StoredTimings {
  std::vector<Timing> whole;  // oldest first
  std::optional<DamagedEntry> damage;
};
StoredTimings read_timings(sql::Connection& connection, const Key& problem);

void write_plan(sql::Connection& connection, const PlanRecord& plan, std::int64_t now);
void write_timing(sql::Connection& connection, const Timing& timing, std::int64_t now_us);

}  // namespace kiln
