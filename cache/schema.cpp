// The tables of kiln.db. docs/cache.md describes each column.
#include "cache/schema.h"

#include <array>

#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr std::int64_t application_id = 0x4b696c6e;  // "Kiln"

// A released script never changes: add another. Large columns come last, since SQLite reads a row only as
// far as it must.
constexpr std::array scripts{R"(
CREATE TABLE plans (
  key TEXT PRIMARY KEY, last_used INTEGER, checksum TEXT, problem TEXT, candidate TEXT,
  build TEXT, name TEXT, sizes TEXT, gpu TEXT, graph TEXT, variant TEXT);
CREATE TABLE kernels (
  key TEXT PRIMARY KEY, checksum TEXT, entry TEXT, compiler TEXT, registers INTEGER, spill_bytes INTEGER,
  digest TEXT, source TEXT, cubin BLOB);
CREATE TABLE plan_kernels (plan TEXT, position INTEGER, kernel TEXT, PRIMARY KEY (plan, position)) WITHOUT ROWID;
CREATE INDEX plans_of_kernel ON plan_kernels (kernel);
CREATE TABLE timings (
  problem TEXT, candidate TEXT, gpu TEXT, sizes TEXT, plan TEXT, time_us REAL NOT NULL, measured INTEGER,
  checksum TEXT, PRIMARY KEY (problem, candidate, gpu, sizes)) WITHOUT ROWID;
)"};

}  // namespace

Migrations store_migrations() { return scripts; }

int read_format(sql::Connection& connection, Migrations migrations) {
  using Kind = sql::Failure::Kind;
  // These come from the file's header. The schema of a newer format may be more than this SQLite can parse.
  const std::int64_t owner = connection.integer("PRAGMA application_id");
  const std::int64_t format = connection.integer("PRAGMA user_version");
  if (owner == 0 && format == 0 && connection.integer("SELECT count(*) FROM sqlite_master") == 0) return 0;
  if (owner != application_id) {
    throw sql::Failure(Kind::other, "it is another program's database; move it, or choose another folder");
  }
  if (format < 1) throw sql::Failure(Kind::damaged, "its format number is not valid");
  if (format > std::ssize(migrations)) {
    throw sql::Failure(Kind::other, fmt::format("it has format {}, and this Kiln knows formats up to {}; "
                                                "upgrade Kiln, or choose another folder",
                                                format, migrations.size()));
  }
  return static_cast<int>(format);
}

void migrate(sql::Connection& connection, Migrations migrations) {
  const Migrations pending = migrations.subspan(read_format(connection, migrations));
  if (pending.empty()) return;
  for (const char* script : pending) connection.run_script(script);
  connection.run_script(
      fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}", application_id, migrations.size()));
}

}  // namespace kiln
