// Moving entries of any kind between caches and bundles.
#include "cache/format/entries.h"

#include <array>

#include "jit/support/text.h"

namespace kiln {
namespace {

using Table = Page::Cursor::Table;

// A plan with its kernels can take a megabyte.
constexpr std::size_t page_size = 32;

Entry read_entry(sql::Connection& connection, Table table, const sql::Rows& row) {
  if (table == Table::timings) return read_timing(connection, row.integer(0));
  if (table == Table::pins) return read_pin(connection, row.integer(0));
  const Key key = Key::from_hex(row.bytes(1)).value_or(Key{});
  auto plan = read_plan(connection, key);
  if (!plan) throw DamagedEntry("plan", key.hex(), "its key does not lead to it");
  return std::move(*plan);
}

// A damaged row never wins.
template <class Read>
bool holds_newer(sql::Rows numbers, std::int64_t time, Read read_time) {
  try {
    return numbers.next() && read_time(numbers.integer(0)) >= time;
  } catch (const DamagedEntry&) {
    return false;
  }
}

struct Merger {
  void operator()(const StoredPlan& stored) const { write_plan(connection, stored.plan, stored.last_used); }
  void operator()(const Kernel& kernel) const { write_kernel(connection, kernel); }
  void operator()(const StoredTiming& stored) const {
    const Timing& timing = stored.timing;
    const bool is_old = holds_newer(
        connection.query(
            "SELECT rowid FROM timings WHERE problem = ? AND candidate = ? AND gpu = ? AND sizes = ?",
            timing.problem.hex(), timing.candidate.hex(), timing.gpu, timing.sizes),
        stored.measured, [&](std::int64_t row) { return read_timing(connection, row).measured; });
    if (!is_old) write_timing(connection, timing, stored.measured);
  }
  void operator()(const Pin& pin) const {
    const bool is_old =
        holds_newer(connection.query("SELECT rowid FROM pins WHERE key = ?", pin.key().hex()), pin.made,
                    [&](std::int64_t row) { return read_pin(connection, row).made; });
    if (!is_old) write_pin(connection, pin);
  }

  sql::Connection& connection;
};

}  // namespace

Page read_page(sql::Connection& connection, Page::Cursor cursor) {
  static constexpr std::array queries{"SELECT rowid, key FROM plans WHERE rowid > ? ORDER BY rowid",
                                      "SELECT rowid FROM timings WHERE rowid > ? ORDER BY rowid",
                                      "SELECT rowid FROM pins WHERE rowid > ? ORDER BY rowid"};
  Page page;
  sql::Rows row = connection.query(queries[cursor.table], cursor.after);
  while (row.next()) {
    // Paging through such a table might never end.
    if (row.integer(0) <= cursor.after)
      throw sql::Failure(sql::Failure::Kind::damaged, "its rows are out of order");
    cursor.after = row.integer(0);
    try {
      page.whole.push_back(read_entry(connection, cursor.table, row));
    } catch (const DamagedEntry& damage) {
      page.damage.push_back(damage);
    }
    if (page.whole.size() + page.damage.size() == page_size) {
      page.next = cursor;
      return page;
    }
  }
  if (cursor.table != Table::pins) page.next = Page::Cursor{static_cast<Table>(cursor.table + 1)};
  return page;
}

void merge(sql::Connection& connection, const Entry& entry) { std::visit(Merger{connection}, entry); }

void check_structure(sql::Connection& connection) {
  sql::Rows row = connection.query("PRAGMA integrity_check(1)");
  if (row.next() && row.bytes(0) != "ok")
    throw sql::Failure(sql::Failure::Kind::damaged, printable(row.bytes(0)));
}

}  // namespace kiln
