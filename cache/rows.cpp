// Records as checksummed rows. A checksum covers the key that was asked for, so a row that a damaged index
// leads to by mistake is refused as well.
#include "cache/rows.h"

#include <bit>

#include "cache/variant_text.h"
#include "jit/support/fail.h"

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
                   plan.sizes, plan.gpu, plan.graph, variant,
                   join(plan.kernels, ",", [](const Kernel& kernel) { return kernel.key.hex(); })});
}

std::string timing_checksum(const Timing& timing, std::int64_t measured) {
  return checksum({"timing", timing.problem.hex(), timing.candidate.hex(), timing.gpu, timing.sizes,
                   timing.plan, std::to_string(std::bit_cast<std::uint64_t>(timing.time_us)),
                   std::to_string(measured)});
}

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

// From the columns candidate, gpu, sizes, plan, time_us, measured and checksum.
std::optional<Timing> timing_at(const sql::Rows& row, const Key& problem) {
  Timing timing{.problem = problem,
                .candidate = key_at(row, 0),
                .plan = row.text(3),
                .sizes = row.text(2),
                .gpu = row.text(1),
                .time_us = row.real(4)};
  if (row.bytes(6) != timing_checksum(timing, row.integer(5))) return std::nullopt;
  return timing;
}

struct PlanRow : StoredPlan {
  Key candidate;
};

// Its kernels have only their keys.
std::optional<PlanRow> read_plan_row(sql::Connection& connection, const Key& key) {
  const std::string hex = key.hex();
  sql::Rows row = connection.query(
      "SELECT last_used, checksum, problem, candidate, build, name, sizes, gpu, graph, variant "
      "FROM plans WHERE key = ?",
      hex);
  if (!row.next()) return std::nullopt;
  PlanRecord plan{.key = key,
                  .problem = key_at(row, 2),
                  .build = row.text(4),
                  .name = row.text(5),
                  .graph = row.text(8),
                  .sizes = row.text(6),
                  .gpu = row.text(7)};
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

PlanSummary::KernelUse read_kernel_use(sql::Connection& connection, const Key& key, int shared_bytes) {
  sql::Rows row = connection.query(
      "SELECT checksum, entry, compiler, registers, spill_bytes, digest, length(cubin) "
      "FROM kernels WHERE key = ?",
      key.hex());
  if (!row.next()) throw DamagedEntry("kernel", key.hex(), "it is missing");
  const Kernel kernel = kernel_without_code(row, key);
  return {key, row.integer(6), kernel.registers, kernel.spill_bytes, shared_bytes};
}

std::optional<double> read_latest_time(sql::Connection& connection, const PlanRow& stored) {
  sql::Rows row = connection.query(
      "SELECT candidate, gpu, sizes, plan, time_us, measured, checksum FROM timings "
      "WHERE problem = ? AND candidate = ? AND gpu = ? ORDER BY measured DESC",
      stored.plan.problem.hex(), stored.candidate.hex(), stored.plan.gpu);
  while (row.next()) {
    if (const auto timing = timing_at(row, stored.plan.problem)) return timing->time_us;
  }
  return std::nullopt;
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
  const PlanRecord& plan = stored->plan;
  PlanSummary summary{plan.key,
                      plan.build,
                      plan.name,
                      plan.variant.name,
                      plan.sizes,
                      plan.gpu,
                      read_latest_time(connection, *stored)};
  for (const Step& step : plan.variant.steps) {
    summary.kernels.push_back(
        read_kernel_use(connection, plan.kernels[step.kernel].key, step.shape.shared_bytes));
  }
  return summary;
}

StoredTimings read_timings(sql::Connection& connection, const Key& problem) {
  StoredTimings timings;
  sql::Rows row = connection.query(
      "SELECT candidate, gpu, sizes, plan, time_us, measured, checksum FROM timings "
      "WHERE problem = ? ORDER BY measured",
      problem.hex());
  while (row.next()) {
    if (auto timing = timing_at(row, problem)) {
      timings.whole.push_back(std::move(*timing));
    } else {
      timings.damage.emplace("a timing of problem", problem.hex(), mismatch);
    }
  }
  return timings;
}

void write_plan(sql::Connection& connection, const PlanRecord& plan, std::int64_t now) {
  const std::string key = plan.key.hex();
  const std::string variant = encode_variant(plan.variant);
  // What could never be read back would be rebuilt by every process, with a false warning of damage.
  decode_variant(variant, static_cast<int>(plan.kernels.size()));
  const Key candidate = candidate_key(plan);
  connection.change(
      "REPLACE INTO plans (key, last_used, checksum, problem, candidate, build, name, sizes, gpu, graph, "
      "variant) "
      "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
      key, now, plan_checksum(plan, candidate, variant), plan.problem.hex(), candidate.hex(), plan.build,
      plan.name, plan.sizes, plan.gpu, plan.graph, variant);
  connection.change("DELETE FROM plan_kernels WHERE plan = ?", key);
  int position = 0;
  for (const Kernel& kernel : plan.kernels) {
    write_kernel(connection, kernel);
    connection.change("INSERT INTO plan_kernels (plan, position, kernel) VALUES (?, ?, ?)", key, position++,
                      kernel.key.hex());
  }
}

void write_timing(sql::Connection& connection, const Timing& timing, std::int64_t now_us) {
  connection.change(
      "REPLACE INTO timings (problem, candidate, gpu, sizes, plan, time_us, measured, checksum) "
      "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
      timing.problem.hex(), timing.candidate.hex(), timing.gpu, timing.sizes, timing.plan, timing.time_us,
      now_us, timing_checksum(timing, now_us));
}

}  // namespace kiln
