// Removing plans, by request and for the size cap. Every function runs inside its caller's transaction.
#pragma once

#include <set>

#include "cache/local/sqlite.h"
#include "cache/store.h"

namespace kiln {

// Returns the keys of the plans, as they were stored.
std::vector<std::string> delete_plans(sql::Connection& connection, const Removal& removal);

std::int64_t used_bytes(sql::Connection& connection);

// What a cache that has passed its cap is cut down to. The slack makes eviction rare.
inline std::int64_t low_water(std::int64_t max_bytes) { return max_bytes / 10 * 9; }

// Removes the least recently used plans, but none whose own key or whose pin's is in `kept`. Returns the
// last use of the last one that it removed, or 0.
std::int64_t evict(sql::Connection& connection, std::int64_t max_bytes, const std::set<std::string>& kept);

}  // namespace kiln
