// RAII wrappers of SQLite's handles, which turn its result codes into exceptions.
#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

struct sqlite3;
struct sqlite3_stmt;

namespace kiln::sql {

// SQLite tracks file locks for the whole process. A child forked during another thread's transaction would
// inherit that record without the locks, so all use of SQLite, and fork() itself, lock this.
// The host's log sink is never called under it.
std::mutex& global_mutex();

class Failure : public std::runtime_error {
 public:
  enum class Kind { busy, damaged, full, other };

  Failure(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

struct Blob {
  std::string_view bytes;
};

// One run of a prepared statement. A column may hold any type, as it does in a damaged file.
class Rows {
 public:
  // Moves to the next row, or the first. False at the end.
  bool next();

  // Valid until next().
  std::string_view bytes(int column) const;
  std::string text(int column) const { return std::string(bytes(column)); }
  std::int64_t integer(int column) const;
  double real(int column) const;

 private:
  friend class Connection;
  struct Reset {
    void operator()(sqlite3_stmt* statement) const;
  };

  explicit Rows(sqlite3_stmt* statement) : statement_(statement) {}
  void bind(int index, std::string_view text);
  void bind(int index, Blob blob);
  void bind(int index, double number);
  void bind(int index, std::integral auto number) { bind_integer(index, number); }
  void bind_integer(int index, std::int64_t number);

  std::unique_ptr<sqlite3_stmt, Reset> statement_;
};

// For one thread at a time.
class Connection {
 public:
  // A file that cannot be written is opened for reading.
  Connection(const std::string& path, bool create);
  // For reading a file that nobody writes. It takes no lock, so it is safe on a network file system.
  static Connection immutable(const std::string& path);
  // A private copy of these bytes.
  static Connection in_memory(std::string_view image);

  // The bytes of the database, as a file would have them.
  std::string image();

  // How long a statement waits for another connection's lock before it fails as busy.
  void set_busy_timeout(std::chrono::milliseconds timeout);

  // Runs statements that take no values.
  void run_script(const std::string& statements);

  // `statement` is prepared once and kept, so it must be a literal, and have one run at a time.
  template <class... Values>
  Rows query(const char* statement, const Values&... values) {
    Rows rows(prepare(statement));
    [[maybe_unused]] int index = 0;
    (rows.bind(++index, values), ...);
    return rows;
  }

  // Returns the number of rows that the statement changed.
  template <class... Values>
  std::int64_t change(const char* statement, const Values&... values) {
    query(statement, values...).next();
    return changed_rows();
  }

  // The first column of the first row, or 0.
  std::int64_t integer(const char* statement);

 private:
  friend class Transaction;
  struct Release {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  Connection(const char* path, int flags, const char* file_system);
  sqlite3_stmt* prepare(const char* statement);
  std::int64_t changed_rows() const;

  std::unique_ptr<sqlite3, Release> handle_;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, Release>> statements_;
};

using Work = std::function<void(Connection&)>;

// Rolls back unless it is committed.
class Transaction {
 public:
  Transaction(Connection& connection, bool writes);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  void commit();

 private:
  Connection& connection_;
};

}  // namespace kiln::sql
