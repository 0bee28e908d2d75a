// The tables of kiln.db. docs/cache.md describes each column.
#include "cache/local/schema.h"

#include <array>

#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr std::int64_t cache_id = 0x4b696c6e;   // "Kiln"
constexpr std::int64_t bundle_id = 0x4b696c42;  // "KilB"

std::int64_t application_id(FileKind kind) { return kind == FileKind::cache ? cache_id : bundle_id; }

// A released script never changes: add another. Large columns come last, since SQLite reads a row only as
// far as it must.
constexpr std::array scripts{R"(
CREATE TABLE plans (
  key TEXT PRIMARY KEY, last_used INTEGER, checksum TEXT, problem TEXT, candidate TEXT,
  build TEXT, name TEXT, sizes TEXT, gpu TEXT, bounds TEXT, pin TEXT, graph TEXT, variant TEXT);
CREATE INDEX plans_by_use ON plans (last_used);
CREATE TABLE kernels (
  key TEXT PRIMARY KEY, checksum TEXT, entry TEXT, compiler TEXT, registers INTEGER, spill_bytes INTEGER,
  digest TEXT, source TEXT, cubin BLOB);
CREATE TABLE plan_kernels (plan TEXT, position INTEGER, kernel TEXT, PRIMARY KEY (plan, position)) WITHOUT ROWID;
CREATE INDEX plans_of_kernel ON plan_kernels (kernel);
CREATE TABLE timings (
  problem TEXT, candidate TEXT, gpu TEXT, sizes TEXT, plan TEXT, time_us REAL NOT NULL, measured INTEGER,
  checksum TEXT, PRIMARY KEY (problem, candidate, gpu, sizes));
CREATE TABLE pins (key TEXT PRIMARY KEY, made INTEGER, checksum TEXT, gpu TEXT, sizes TEXT, plan TEXT, graph TEXT);
)"};

}  // namespace

Migrations store_migrations() { return scripts; }

int read_format(sql::Connection& connection, Migrations migrations, FileKind kind) {
  using Kind = sql::Failure::Kind;
  // These come from the file's header. The schema of a newer format may be more than this SQLite can parse.
  const std::int64_t owner = connection.integer("PRAGMA application_id");
  const std::int64_t format = connection.integer("PRAGMA user_version");
  if (owner == 0 && format == 0 && connection.integer("SELECT count(*) FROM sqlite_master") == 0) return 0;
  if (owner != application_id(kind)) {
    throw sql::Failure(Kind::other,
                       kind == FileKind::bundle ? "it is not a bundle; `kiln export` writes one"
                       : owner == bundle_id
                           ? "it is a bundle; move it, and name it in KILN_CACHE_PATH"
                           : "it is another program's database; move it, or choose another folder");
  }
  if (format < 1) throw sql::Failure(Kind::damaged, "its format number is not valid");
  if (format > std::ssize(migrations)) {
    throw sql::Failure(Kind::other,
                       fmt::format("it has format {}, and this Kiln knows formats up to {}; "
                                   "upgrade Kiln, or choose another {}",
                                   format, migrations.size(), kind == FileKind::cache ? "folder" : "bundle"));
  }
  return static_cast<int>(format);
}

void migrate(sql::Connection& connection, Migrations migrations, FileKind kind) {
  const Migrations pending = migrations.subspan(read_format(connection, migrations, kind));
  if (pending.empty()) return;
  for (const char* script : pending) connection.run_script(script);
  connection.run_script(fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}",
                                    application_id(kind), migrations.size()));
}

}  // namespace kiln
