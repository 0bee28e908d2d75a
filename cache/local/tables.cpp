// Records as checksummed rows. A checksum covers the key that was asked for, so a row that a damaged index
// leads to by mistake is refused as well.
#include "cache/local/tables.h"

#include <array>
#include <bit>

#include "cache/format/variant_text.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

constexpr std::string_view mismatch = "its checksum does not match";

std::string checksum(std::initializer_list<std::string_view> fields) { return hash_fields(fields).hex(); }

// A kernel's checksum takes in its source and cubin through `digest`, so that listing need not read them.
std::string kernel_checksum(const Kernel& kernel, std::int64_t cubin_bytes, std::string_view digest) {
  return checksum({"kernel", kernel.key.hex(), kernel.entry, kernel.compiler,
                   std::to_string(kernel.registers), std::to_string(kernel.spill_bytes),
                   std::to_string(cubin_bytes), digest});
}

std::string plan_checksum(const PlanRecord& plan, const Key& candidate, std::string_view variant) {
  return checksum({"plan", plan.key.hex(), plan.problem.hex(), candidate.hex(), plan.build, plan.name,
                   plan.sizes, plan.gpu, plan.bounds, plan.pin, plan.graph, variant,
                   join(plan.kernels, ",", [](const Kernel& kernel) { return kernel.key.hex(); })});
}

std::string timing_checksum(const Timing& timing, std::int64_t measured) {
  return checksum({"timing", timing.problem.hex(), timing.candidate.hex(), timing.gpu, timing.sizes,
                   timing.plan, std::to_string(std::bit_cast<std::uint64_t>(timing.time_us)),
                   std::to_string(measured)});
}

std::string pin_checksum(const Pin& pin) { return checksum({pin.key().hex(), std::to_string(pin.made)}); }

// What is not a key becomes one that fails the row's checksum.
Key key_at(const sql::Rows& row, int column) { return Key::from_hex(row.bytes(column)).value_or(Key{}); }

// From the columns checksum, entry, compiler, registers, spill_bytes, digest and length(cubin).
Kernel kernel_without_code(const sql::Rows& row, const Key& key) {
  Kernel kernel{.key = key,
                .entry = row.text(1),
                .compiler = row.text(2),
                .registers = static_cast<int>(row.integer(3)),
                .spill_bytes = static_cast<int>(row.integer(4))};
  if (row.bytes(0) != kernel_checksum(kernel, row.integer(6), row.bytes(5))) {
    throw DamagedEntry("kernel", key.hex(), mismatch);
  }
  return kernel;
}

template <class Record>
Found<Record> read_rows(sql::Connection& connection, sql::Rows rowids,
                        Record (*read)(sql::Connection&, std::int64_t)) {
  Found<Record> found;
  while (rowids.next()) {
    try {
      found.intact.push_back(read(connection, rowids.integer(0)));
    } catch (const DamagedEntry& damage) {
      found.damage = damage;
    }
  }
  return found;
}

struct PlanRow : StoredPlan {
  Key candidate;
};

// Its kernels have only their keys.
std::optional<PlanRow> read_plan_row(sql::Connection& connection, const Key& key) {
  const std::string hex = key.hex();
  sql::Rows row = connection.query(
      "SELECT last_used, checksum, problem, candidate, build, name, sizes, gpu, graph, variant, bounds, pin "
      "FROM plans WHERE key = ?",
      hex);
  if (!row.next()) return std::nullopt;
  PlanRecord plan{.key = key,
                  .problem = key_at(row, 2),
                  .build = row.text(4),
                  .name = row.text(5),
                  .graph = row.text(8),
                  .sizes = row.text(6),
                  .gpu = row.text(7),
                  .bounds = row.text(10),
                  .pin = row.text(11)};
  sql::Rows uses = connection.query("SELECT kernel FROM plan_kernels WHERE plan = ? ORDER BY position", hex);
  while (uses.next()) plan.kernels.push_back({.key = key_at(uses, 0)});

  const Key candidate = key_at(row, 3);
  if (row.bytes(1) != plan_checksum(plan, candidate, row.bytes(9))) throw DamagedEntry("plan", hex, mismatch);
  try {
    plan.variant = decode_variant(row.bytes(9), static_cast<int>(plan.kernels.size()));
  } catch (const Error& error) {
    throw DamagedEntry("plan", hex, error.what());
  }
  return PlanRow{{std::move(plan), row.integer(0)}, candidate};
}

void read_resources(sql::Connection& connection, PlanSummary::KernelUse& use) {
  sql::Rows row = connection.query(
      "SELECT checksum, entry, compiler, registers, spill_bytes, digest, length(cubin) "
      "FROM kernels WHERE key = ?",
      use.key.hex());
  if (!row.next()) throw DamagedEntry("kernel", use.key.hex(), "it is missing");
  const Kernel kernel = kernel_without_code(row, use.key);
  use.bytes = row.integer(6);
  use.registers = kernel.registers;
  use.spill_bytes = kernel.spill_bytes;
}

enum class Table { plans, timings, pins };

// The first column is the rowid, and the parameter is the last one that was read.
const char* scan_query(Table table) {
  static constexpr std::array queries{"SELECT rowid, key FROM plans WHERE rowid > ? ORDER BY rowid",
                                      "SELECT rowid FROM timings WHERE rowid > ? ORDER BY rowid",
                                      "SELECT rowid FROM pins WHERE rowid > ? ORDER BY rowid"};
  return queries[static_cast<int>(table)];
}

// A plan with its kernels can take a megabyte.
constexpr std::size_t batch_size = 32;

Entry read_entry(sql::Connection& connection, Table table, const sql::Rows& row) {
  if (table == Table::timings) return read_timing(connection, row.integer(0));
  if (table == Table::pins) return read_pin(connection, row.integer(0));
  const Key key = Key::from_hex(row.bytes(1)).value_or(Key{});
  auto plan = read_plan(connection, key);
  if (!plan) throw DamagedEntry("plan", key.hex(), "its key does not lead to it");
  return std::move(*plan);
}

// Returns the last rowid that it read, or nothing at the end of the table.
std::optional<std::int64_t> read_batch(sql::Connection& connection, Table table, std::int64_t after,
                                       Batch& batch) {
  sql::Rows row = connection.query(scan_query(table), after);
  while (row.next()) {
    // A scan of such a table might never end.
    if (row.integer(0) <= after) throw sql::Failure(sql::Failure::Kind::damaged, "its rows are out of order");
    after = row.integer(0);
    try {
      batch.intact.push_back(read_entry(connection, table, row));
    } catch (const DamagedEntry& damage) {
      batch.damage.push_back(damage);
    }
    if (batch.intact.size() + batch.damage.size() == batch_size) return after;
  }
  return std::nullopt;
}

// Finds damage to an index or a page, which no row's checksum shows.
void check_structure(sql::Connection& connection) {
  sql::Rows row = connection.query("PRAGMA integrity_check(1)");
  if (row.next() && row.bytes(0) != "ok")
    throw sql::Failure(sql::Failure::Kind::damaged, printable(row.bytes(0)));
}

// A damaged row never wins.
template <class Read>
bool holds_newer(sql::Rows rowids, std::int64_t time, Read read_time) {
  try {
    return rowids.next() && read_time(rowids.integer(0)) >= time;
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

DamagedEntry::DamagedEntry(std::string_view kind, std::string_view key, std::string_view why)
    : std::runtime_error(fmt::format("{} {} is damaged ({})", kind, key, why)) {}

std::optional<StoredPlan> read_plan(sql::Connection& connection, const Key& key) {
  std::optional<PlanRow> stored = read_plan_row(connection, key);
  if (!stored) return std::nullopt;
  for (Kernel& kernel : stored->plan.kernels) {
    std::optional<Kernel> whole = read_kernel(connection, kernel.key);
    if (!whole) throw DamagedEntry("kernel", kernel.key.hex(), "it is missing");
    kernel = std::move(*whole);
  }
  return StoredPlan{std::move(stored->plan), stored->last_used};
}

std::optional<Kernel> read_kernel(sql::Connection& connection, const Key& key) {
  sql::Rows row = connection.query(
      "SELECT checksum, entry, compiler, registers, spill_bytes, digest, length(cubin), source, cubin "
      "FROM kernels WHERE key = ?",
      key.hex());
  if (!row.next()) return std::nullopt;
  Kernel kernel = kernel_without_code(row, key);
  kernel.source = row.bytes(7);
  kernel.cubin = row.bytes(8);
  if (row.bytes(5) != checksum({kernel.source, kernel.cubin}))
    throw DamagedEntry("kernel", key.hex(), mismatch);
  return kernel;
}

std::optional<PlanSummary> read_summary(sql::Connection& connection, std::string_view key) {
  const std::optional<Key> parsed = Key::from_hex(key);
  if (!parsed) throw DamagedEntry("a plan's", "key", "it is not 32 hexadecimal digits");
  const std::optional<PlanRow> stored = read_plan_row(connection, *parsed);
  if (!stored) return std::nullopt;
  PlanSummary summary = summarize(stored->plan, stored->candidate);
  for (PlanSummary::KernelUse& kernel : summary.kernels) read_resources(connection, kernel);
  std::vector<Timing> timings;
  for (const StoredTiming& each : read_timings(connection, summary.problem).intact)
    timings.push_back(each.timing);
  summary.take_times(timings);
  return summary;
}

std::vector<std::string> read_plan_keys(sql::Connection& connection, std::string_view after, int most) {
  std::vector<std::string> keys;
  sql::Rows row = connection.query("SELECT key FROM plans WHERE key > ? ORDER BY key LIMIT ?", after, most);
  while (row.next()) {
    // A scan of such an index might never end.
    if (row.bytes(0) <= (keys.empty() ? after : std::string_view(keys.back()))) {
      throw sql::Failure(sql::Failure::Kind::damaged, "its index is out of order");
    }
    keys.push_back(row.text(0));
  }
  return keys;
}

std::optional<std::int64_t> read_last_use(sql::Connection& connection, const Key& key) {
  sql::Rows row = connection.query("SELECT last_used FROM plans WHERE key = ?", key.hex());
  return row.next() ? std::optional(row.integer(0)) : std::nullopt;
}

StoredTiming read_timing(sql::Connection& connection, std::int64_t rowid) {
  sql::Rows row = connection.query(
      "SELECT problem, candidate, plan, sizes, gpu, time_us, measured, checksum FROM timings WHERE rowid = ?",
      rowid);
  if (!row.next()) throw DamagedEntry("a", "timing", "it is missing");
  Timing timing{key_at(row, 0), key_at(row, 1), row.text(2), row.text(3), row.text(4), row.real(5)};
  if (row.bytes(7) != timing_checksum(timing, row.integer(6))) {
    throw DamagedEntry("a timing of problem", timing.problem.hex(), mismatch);
  }
  return {std::move(timing), row.integer(6)};
}

Pin read_pin(sql::Connection& connection, std::int64_t rowid) {
  sql::Rows row = connection.query(
      "SELECT graph, gpu, sizes, plan, made, checksum, key FROM pins WHERE rowid = ?", rowid);
  if (!row.next()) throw DamagedEntry("a", "pin", "it is missing");
  Pin pin{row.text(0), row.text(1), row.text(2), row.text(3), row.integer(4)};
  if (row.bytes(5) != pin_checksum(pin) || key_at(row, 6) != pin.key()) {
    throw DamagedEntry("pin", key_at(row, 6).hex(), mismatch);
  }
  return pin;
}

Found<StoredTiming> read_timings(sql::Connection& connection, const Key& problem) {
  auto found = read_rows(
      connection,
      connection.query("SELECT rowid FROM timings WHERE problem = ? ORDER BY measured", problem.hex()),
      read_timing);
  std::erase_if(found.intact, [&](const StoredTiming& each) { return each.timing.problem != problem; });
  return found;
}

Found<Pin> read_pins(sql::Connection& connection) {
  return read_rows(connection, connection.query("SELECT rowid FROM pins"), read_pin);
}

void write_kernel(sql::Connection& connection, const Kernel& kernel) {
  try {
    // Many plans share a kernel, and reading it costs far less than writing it.
    if (read_kernel(connection, kernel.key) == kernel) return;
  } catch (const DamagedEntry&) {
    // It is replaced below.
  }
  const std::string digest = checksum({kernel.source, kernel.cubin});
  connection.change(
      "REPLACE INTO kernels (key, checksum, entry, compiler, registers, spill_bytes, digest, source, cubin) "
      "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
      kernel.key.hex(), kernel_checksum(kernel, std::ssize(kernel.cubin), digest), kernel.entry,
      kernel.compiler, kernel.registers, kernel.spill_bytes, digest, kernel.source, sql::Blob{kernel.cubin});
}

void write_plan(sql::Connection& connection, const PlanRecord& plan, std::int64_t now) {
  const std::string key = plan.key.hex();
  const std::string variant = encode_variant(plan.variant);
  // What could never be read back would be rebuilt by every process, with a false warning of damage.
  decode_variant(variant, static_cast<int>(plan.kernels.size()));
  const Key candidate = candidate_key(plan);
  connection.change(
      "REPLACE INTO plans (key, last_used, checksum, problem, candidate, build, name, sizes, gpu, graph, "
      "variant, bounds, pin) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
      key, now, plan_checksum(plan, candidate, variant), plan.problem.hex(), candidate.hex(), plan.build,
      plan.name, plan.sizes, plan.gpu, plan.graph, variant, plan.bounds, plan.pin);
  connection.change("DELETE FROM plan_kernels WHERE plan = ?", key);
  int position = 0;
  for (const Kernel& kernel : plan.kernels) {
    write_kernel(connection, kernel);
    connection.change("INSERT INTO plan_kernels (plan, position, kernel) VALUES (?, ?, ?)", key, position++,
                      kernel.key.hex());
  }
}

void write_last_use(sql::Connection& connection, const Key& key, std::int64_t now) {
  connection.change("UPDATE plans SET last_used = ? WHERE key = ?", now, key.hex());
}

void write_timing(sql::Connection& connection, const Timing& timing, std::int64_t measured) {
  connection.change(
      "REPLACE INTO timings (problem, candidate, gpu, sizes, plan, time_us, measured, checksum) "
      "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
      timing.problem.hex(), timing.candidate.hex(), timing.gpu, timing.sizes, timing.plan, timing.time_us,
      measured, timing_checksum(timing, measured));
}

void write_pin(sql::Connection& connection, const Pin& pin) {
  connection.change(
      "REPLACE INTO pins (key, made, checksum, gpu, sizes, plan, graph) VALUES (?, ?, ?, ?, ?, ?, ?)",
      pin.key().hex(), pin.made, pin_checksum(pin), pin.gpu, pin.sizes, pin.plan, pin.graph);
}

void merge(sql::Connection& connection, const Entry& entry) { std::visit(Merger{connection}, entry); }

void for_each_batch(const TableFile& file, const std::function<void(Batch&)>& visit) {
  for (const Table table : {Table::plans, Table::timings, Table::pins}) {
    for (std::optional<std::int64_t> after = 0; after;) {
      Batch batch;
      std::optional<std::int64_t> last;
      file.read(
          [&](sql::Connection& connection) { last = read_batch(connection, table, *after, batch = {}); });
      visit(batch);
      after = last;
    }
  }
}

Tally salvage(sql::Connection& damaged, sql::Connection& connection) {
  // More rowids than a page holds are tried one by one past a fault, and then ever longer leaps.
  constexpr int single_steps = 512, leaps = 40;
  Tally saved;
  for (const Table table : {Table::pins, Table::timings, Table::plans}) {
    std::int64_t after = 0;
    for (int faults = 0; faults < single_steps + leaps && after < std::int64_t{1} << 62;) {
      std::optional<Entry> entry;
      try {
        sql::Rows row = damaged.query(scan_query(table), after);
        if (!row.next()) break;
        if (row.integer(0) <= after)
          throw sql::Failure(sql::Failure::Kind::damaged, "its rows are out of order");
        after = row.integer(0);
        faults = 0;
        entry = read_entry(damaged, table, row);
      } catch (const DamagedEntry&) {
        continue;
      } catch (const sql::Failure&) {
        // The first fault may lie in the row's own pages, and then the next row is whole.
        if (faults++ > 0) after += std::int64_t{1} << std::max(faults - single_steps, 0);
        continue;
      }
      merge(connection, *entry);
      saved.count(*entry);
    }
  }
  return saved;
}

void verify_file(const TableFile& file, Verification& result) {
  try {
    file.read(check_structure);
    for_each_batch(file, [&](const Batch& batch) {
      for (const Entry& entry : batch.intact) result.whole.count(entry);
      for (const DamagedEntry& damage : batch.damage)
        result.damage.push_back(fmt::format("in {}, {}", file.name, damage.what()));
    });
  } catch (const Error& error) {
    result.damage.emplace_back(error.what());
  }
}

}  // namespace kiln
