// Removing plans, by request and for the size cap.
#include "cache/local/eviction.h"

namespace kiln {
namespace {

// A row of `timings` and its index entry, rounded up.
constexpr std::int64_t timing_bytes = 512;

// Its kernels go too, if no other plan uses them.
void delete_plan(sql::Connection& connection, const std::string& key) {
  connection.change(
      "DELETE FROM kernels WHERE key IN (SELECT kernel FROM plan_kernels WHERE plan = ?1) "
      "AND NOT EXISTS (SELECT 1 FROM plan_kernels WHERE kernel = key AND plan != ?1)",
      key);
  connection.change("DELETE FROM plan_kernels WHERE plan = ?", key);
  connection.change("DELETE FROM plans WHERE key = ?", key);
}

void delete_unused_kernels(sql::Connection& connection) {
  connection.run_script(
      "DELETE FROM plan_kernels WHERE NOT EXISTS (SELECT 1 FROM plans WHERE key = plan);"
      "DELETE FROM kernels WHERE NOT EXISTS (SELECT 1 FROM plan_kernels WHERE kernel = key)");
}

}  // namespace

std::vector<std::string> delete_plans(sql::Connection& connection, const Removal& removal) {
  std::vector<std::string> keys;
  const auto collect = [&](sql::Rows row) {
    while (row.next()) keys.push_back(row.text(0));
  };
  if (removal.all) {
    connection.run_script("DELETE FROM plan_kernels; DELETE FROM kernels; DELETE FROM timings");
    collect(connection.query("DELETE FROM plans RETURNING key"));
  }
  for (const Key& key : removal.keys)
    collect(connection.query("DELETE FROM plans WHERE key = ? RETURNING key", key.hex()));
  if (removal.unless_build) {
    collect(connection.query("DELETE FROM plans WHERE build IS NOT ? RETURNING key", *removal.unless_build));
  }
  if (removal.unused_for) {
    collect(connection.query("DELETE FROM plans WHERE ? - last_used >= ? RETURNING key", since_1970(),
                             removal.unused_for->count()));
  }
  delete_unused_kernels(connection);
  return keys;
}

std::int64_t used_bytes(sql::Connection& connection) {
  return (connection.integer("PRAGMA page_count") - connection.integer("PRAGMA freelist_count")) *
         connection.integer("PRAGMA page_size");
}

std::int64_t evict(sql::Connection& connection, std::int64_t max_bytes, const std::set<std::string>& kept) {
  // Another process may have done it since the caller looked.
  if (used_bytes(connection) <= max_bytes) return 0;
  // Replacing a plan can leave a kernel that no other uses.
  delete_unused_kernels(connection);
  // Timings cost GPU time and little space, so they outlive their plans until they crowd others out.
  if (connection.integer("SELECT count(*) FROM timings") * timing_bytes > max_bytes / 4) {
    connection.change("DELETE FROM timings WHERE problem NOT IN (SELECT problem FROM plans)");
  }
  std::int64_t last_use = 0;
  // SQLite allows a query's current row to be deleted.
  sql::Rows row = connection.query("SELECT key, pin, last_used FROM plans ORDER BY last_used, rowid");
  while (used_bytes(connection) > low_water(max_bytes) && row.next()) {
    if (kept.contains(row.text(0)) || kept.contains(row.text(1))) continue;
    last_use = row.integer(2);
    delete_plan(connection, row.text(0));
  }
  return last_use;
}

}  // namespace kiln
