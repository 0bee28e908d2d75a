// kiln.db: its schema (described in docs/cache.md), migrations, busy waits and recovery from damage.
#include "cache/local/database.h"

#include <unistd.h>

#include <array>
#include <mutex>
#include <thread>
#include <utility>

#include "cache/local/tables.h"
#include "jit/support/fail.h"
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

using namespace std::chrono_literals;

// The longest wait inside SQLite. Between waits, other threads and fork() get the mutex.
constexpr auto wait_slice = 100ms;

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

struct Database::Outcome {
  enum class Kind { done, absent, busy, replaced } kind;
  std::string warning = {};
};

Database::Database(Folder folder, Logger log, std::chrono::milliseconds timeout, Migrations migrations)
    : folder_(std::move(folder)), log_(std::move(log)), timeout_(timeout), migrations_(migrations) {}

Database::~Database() {
  const std::lock_guard lock(sql::global_mutex());
  connection_.reset();
}

bool Database::transact(Access access, const sql::Work& work) {
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  // A disk that damages each new file must not be filled with them.
  int replacements_left = access == Access::hint || access == Access::inspect ? 0 : 2;
  while (true) {
    Outcome outcome{};
    try {
      const bool may_wait = access != Access::hint && std::chrono::steady_clock::now() < deadline;
      outcome = attempt(access, work, may_wait, replacements_left > 0);
    } catch (const Error& error) {
      if (folder_.database_path().empty()) throw;
      const std::string message =
          fmt::format("cannot use the cache {}: {}", folder_.database_path(), error.what());
      if (dynamic_cast<const DiskFull*>(&error) != nullptr) throw DiskFull(message);
      throw Error(ErrorCode::storage, message);
    }
    if (!outcome.warning.empty()) warn_once(outcome.warning, outcome.warning);
    switch (outcome.kind) {
      case Outcome::Kind::done: return true;
      case Outcome::Kind::absent: return false;
      case Outcome::Kind::replaced: --replacements_left; break;
      case Outcome::Kind::busy: std::this_thread::sleep_for(1ms); break;
    }
  }
}

Database::Outcome Database::attempt(Access access, const sql::Work& work, bool may_wait, bool may_set_aside) {
  const std::lock_guard lock(sql::global_mutex());
  try {
    if (!connect(access == Access::create)) return {Outcome::Kind::absent};
    connection_->set_busy_timeout(access == Access::hint ? 0ms : wait_slice);
    return {run(access, work) ? Outcome::Kind::done : Outcome::Kind::absent};
  } catch (const sql::Failure& failure) {
    if (failure.kind() == sql::Failure::Kind::busy) {
      if (may_wait && !stalled_) return {Outcome::Kind::busy};
      // A stopped process can hold its lock for ever, which must not cost every later call the same wait.
      stalled_ = stalled_ || access != Access::hint;
      fail(ErrorCode::storage, "another process keeps it locked");
    }
    connection_.reset();
    if (failure.kind() == sql::Failure::Kind::full) throw DiskFull(failure.what());
    if (may_set_aside && file_ && folder_.database_id() != file_) return {Outcome::Kind::replaced};
    if (!may_set_aside || !file_ || failure.kind() != sql::Failure::Kind::damaged) {
      fail(ErrorCode::storage, "{}", failure.what());
    }
    const std::optional<std::string> aside = folder_.set_aside(*file_);
    if (!aside) return {Outcome::Kind::replaced};
    return {Outcome::Kind::replaced,
            fmt::format("the cache {} is damaged ({}); it was moved to {}{}", folder_.database_path(),
                        failure.what(), *aside, recover_from(*aside))};
  }
}

std::string Database::recover_from(const std::string& damaged) {
  Tally saved;
  try {
    sql::Connection source(damaged, false);
    // Otherwise SQLite reads nothing of a file that is shorter than its header says.
    source.run_script("PRAGMA writable_schema = ON");
    if (read_format(source, migrations_) != std::ssize(migrations_)) return "";
    connect(true);
    connection_->set_busy_timeout(timeout_);
    run(Access::create, [&](sql::Connection& connection) { saved = salvage(source, connection); });
  } catch (const sql::Failure&) {
    connection_.reset();
    return "";
  }
  return fmt::format(", and what was whole is kept (pins: {}, timings: {}, plans: {})", saved.pins,
                     saved.timings, saved.plans);
}

bool Database::connect(bool create) {
  const std::optional<FileId> current = folder_.database_id();
  if (!connection_ || !current || current != file_ || process_ != getpid()) {
    connection_.reset();
    // Taken before opening: if the file is replaced in between, the new one is never mistaken for damaged.
    file_ = current;
    if (!current && !create) return false;
    if (!current) folder_.create();
    folder_.check_owners_up_from(folder_.database_path());
    connection_.emplace(folder_.database_path(), create);
    if (!current) folder_.share_database();
    process_ = getpid();
    page_cache_is_set_ = false;
  }
  folder_.check_journal_owner();
  return true;
}

bool Database::run(Access access, const sql::Work& work) {
  sql::Connection& connection = *connection_;
  sql::Transaction reading(connection, false);
  const int format = read_format(connection, migrations_);
  // A kernel's pages are read once, and fresh memory for them costs more than the reading. A write still
  // gathers 500 pages before it locks readers out. This reads the schema, so it follows the format's check.
  if (!std::exchange(page_cache_is_set_, true)) {
    connection.run_script("PRAGMA cache_size = 24; PRAGMA cache_spill = 500");
  }
  if (format == 0 && access != Access::create) return false;
  const bool only_reads =
      (access == Access::read || access == Access::inspect) && format == std::ssize(migrations_);
  if (only_reads) work(connection);
  reading.commit();
  if (only_reads) return true;

  // Neither setting can change inside a transaction. The first makes each commit give free pages back.
  if (format == 0) connection.run_script("PRAGMA auto_vacuum = FULL");
  connection.run_script(access == Access::hint ? "PRAGMA synchronous = OFF" : "PRAGMA synchronous = FULL");
  sql::Transaction writing(connection, true);
  migrate(connection, migrations_);
  work(connection);
  writing.commit();
  stalled_ = false;
  return true;
}

// Other processes keep the file open, so deleting it would free nothing. The transaction keeps writers out.
void Database::truncate() {
  transact(Access::change, [&](sql::Connection& /*connection*/) {
    if (::truncate(folder_.database_path().c_str(), 0) != 0)
      fail(ErrorCode::storage, "{}", std::generic_category().message(errno));
  });
}

void Database::warn_once(const std::string& id, const std::string& message) {
  {
    const std::lock_guard lock(sql::global_mutex());
    if (!reported_.insert(id).second) return;
  }
  log_(LogLevel::warning, "{}", message);
}

}  // namespace kiln
