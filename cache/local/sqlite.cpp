// RAII wrappers of SQLite's handles. This is the only file that calls SQLite.
#include "cache/local/sqlite.h"

#include <pthread.h>
#include <sqlite3.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

#include "jit/support/text.h"

namespace kiln::sql {
namespace {

Failure::Kind kind_of(int code) {
  switch (code) {
    case SQLITE_BUSY: return Failure::Kind::busy;
    // Kiln's statements are fixed, so a plain error ("no such column") means that the schema is not Kiln's.
    case SQLITE_ERROR:
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB: return Failure::Kind::damaged;
    default: return Failure::Kind::other;
  }
}

void check(sqlite3* connection, int code) {
  if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE) return;
  // It may quote a damaged schema.
  std::string message = printable(sqlite3_errmsg(connection));
  const int cause = sqlite3_system_errno(connection);
  if (code == SQLITE_IOERR && cause != 0) message += ": " + std::generic_category().message(cause);
  const bool is_full = code == SQLITE_FULL || ((code == SQLITE_IOERR || code == SQLITE_CANTOPEN) &&
                                               (cause == ENOSPC || cause == EDQUOT));
  throw Failure(is_full ? Failure::Kind::full : kind_of(code), message);
}

void check(sqlite3_stmt* statement, int code) { check(sqlite3_db_handle(statement), code); }

// SQLite binds a null pointer as NULL, whatever its length.
const char* first_byte(std::string_view bytes) { return bytes.empty() ? "" : bytes.data(); }

}  // namespace

std::mutex& global_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

void Rows::Reset::operator()(sqlite3_stmt* statement) const {
  sqlite3_reset(statement);
  sqlite3_clear_bindings(statement);
}

bool Rows::next() {
  const int code = sqlite3_step(statement_.get());
  check(statement_.get(), code);
  return code == SQLITE_ROW;
}

std::string_view Rows::bytes(int column) const {
  const auto* first = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  if (first == nullptr) return "";
  return {first, static_cast<std::size_t>(sqlite3_column_bytes(statement_.get(), column))};
}

std::int64_t Rows::integer(int column) const { return sqlite3_column_int64(statement_.get(), column); }

double Rows::real(int column) const { return sqlite3_column_double(statement_.get(), column); }

void Rows::bind(int index, std::string_view text) {
  check(statement_.get(), sqlite3_bind_text64(statement_.get(), index, first_byte(text), text.size(),
                                              SQLITE_TRANSIENT, SQLITE_UTF8));
}

void Rows::bind(int index, Blob blob) {
  check(statement_.get(), sqlite3_bind_blob64(statement_.get(), index, first_byte(blob.bytes),
                                              blob.bytes.size(), SQLITE_TRANSIENT));
}

void Rows::bind(int index, double number) {
  check(statement_.get(), sqlite3_bind_double(statement_.get(), index, number));
}

void Rows::bind_integer(int index, std::int64_t number) {
  check(statement_.get(), sqlite3_bind_int64(statement_.get(), index, number));
}

void Connection::Release::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }

void Connection::Release::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Connection::Connection(const std::string& path, bool create)
    : Connection(path.c_str(), SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0), nullptr) {}

Connection::Connection(const char* path, int flags, const char* file_system) {
  sqlite3* opened = nullptr;
  const int code = sqlite3_open_v2(path, &opened, flags | SQLITE_OPEN_NOMUTEX, file_system);
  handle_.reset(opened);
  check(opened, code);
  // Neither reads the file. Some builds zero deleted pages by default, which makes clearing a cache need
  // as much free space again.
  run_script("PRAGMA cell_size_check = ON; PRAGMA secure_delete = OFF");
}

Connection Connection::immutable(const std::string& path) {
  return {path.c_str(), SQLITE_OPEN_READONLY, "unix-none"};
}

Connection Connection::in_memory(std::string_view image) {
  Connection connection(":memory:", true);
  if (image.empty()) return connection;
  auto* copy = static_cast<unsigned char*>(sqlite3_malloc64(image.size()));
  if (copy == nullptr) throw std::bad_alloc();
  std::copy(image.begin(), image.end(), copy);
  // It frees the copy even if it fails.
  check(connection.handle_.get(),
        sqlite3_deserialize(connection.handle_.get(), "main", copy, std::ssize(image), std::ssize(image),
                            SQLITE_DESERIALIZE_FREEONCLOSE | SQLITE_DESERIALIZE_RESIZEABLE));
  return connection;
}

std::string Connection::image() {
  sqlite3_int64 size = 0;
  const std::unique_ptr<unsigned char, decltype(&sqlite3_free)> bytes(
      sqlite3_serialize(handle_.get(), "main", &size, 0), sqlite3_free);
  if (!bytes) throw Failure(Failure::Kind::other, "it cannot be copied into memory");
  return {reinterpret_cast<const char*>(bytes.get()), static_cast<std::size_t>(size)};
}

void Connection::set_busy_timeout(std::chrono::milliseconds timeout) {
  sqlite3_busy_timeout(handle_.get(), static_cast<int>(timeout.count()));
}

void Connection::run_script(const std::string& statements) {
  check(handle_.get(), sqlite3_exec(handle_.get(), statements.c_str(), nullptr, nullptr, nullptr));
}

std::int64_t Connection::integer(const char* statement) {
  Rows rows = query(statement);
  return rows.next() ? rows.integer(0) : 0;
}

sqlite3_stmt* Connection::prepare(const char* statement) {
  auto& kept = statements_[statement];
  if (!kept) {
    sqlite3_stmt* prepared = nullptr;
    check(handle_.get(), sqlite3_prepare_v2(handle_.get(), statement, -1, &prepared, nullptr));
    kept.reset(prepared);
  }
  return kept.get();
}

std::int64_t Connection::changed_rows() const { return sqlite3_changes(handle_.get()); }

Transaction::Transaction(Connection& connection, bool writes) : connection_(connection) {
  // A transaction that reads and then asks to write fails at once, without waiting, if another is writing.
  connection_.change(writes ? "BEGIN IMMEDIATE" : "BEGIN");
}

Transaction::~Transaction() {
  sqlite3* handle = connection_.handle_.get();
  // If this fails the journal stays, and the next connection rolls it back.
  if (sqlite3_get_autocommit(handle) == 0) sqlite3_exec(handle, "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::commit() { connection_.change("COMMIT"); }

}  // namespace kiln::sql
