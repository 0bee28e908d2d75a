// Removing plans, by request and for the size cap. Every function runs inside its caller's transaction.
#pragma once

#include <set>

#include "cache/format/records.h"
#include "cache/local/sqlite.h"

namespace kiln {

// A plan is removed if it matches any of these.
struct Removal {
  std::vector<Key> keys = {};
  bool all = false;
  std::optional<std::string> unless_build = {};
  std::optional<std::chrono::seconds> unused_for = {};
};

// Returns the keys of the plans, as they were stored.
std::vector<std::string> delete_plans(sql::Connection& connection, const Removal& removal);

std::int64_t used_bytes(sql::Connection& connection);

// What a cache that has passed its cap is cut down to. The slack makes eviction rare.
inline std::int64_t low_water(std::int64_t max_bytes) { return max_bytes / 10 * 9; }

// Removes the least recently used plans, but none whose own key or whose pin's is in `kept`. Returns the
// last use of the last one that it removed, or 0.
std::int64_t evict(sql::Connection& connection, std::int64_t max_bytes, const std::set<std::string>& kept);

}  // namespace kiln
