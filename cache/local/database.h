// kiln.db: its schema, and transactions on a file that other processes may lock, replace or migrate.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "cache/local/folder.h"
#include "cache/local/sqlite.h"
#include "jit/support/logger.h"
#include "kiln/error.h"

namespace kiln {

// Script i takes a file from format i to format i + 1. An empty file has format 0.
using Migrations = std::span<const char* const>;

Migrations store_migrations();

// Both have the same tables. Their marks differ, so that Kiln never writes to a bundle.
enum class FileKind { cache, bundle };

// Both need a transaction. They throw sql::Failure for another program's file, or one of a newer format.
int read_format(sql::Connection& connection, Migrations migrations, FileKind kind = FileKind::cache);
void migrate(sql::Connection& connection, Migrations migrations, FileKind kind = FileKind::cache);

struct DiskFull : Error {
  explicit DiskFull(const std::string& message) : Error(ErrorCode::storage, message) {}
};

enum class Access {
  read,
  inspect,  // as `read`, but a damaged file is an error, and stays where it is
  create,   // writes, and makes the folder and the database if need be
  change,   // writes to a database that exists
  hint,     // as `change`, for what is fine to lose: it waits for neither a lock nor the disk
};

// Safe to share between threads, and to use on both sides of a fork.
class Database {
 public:
  Database(Folder folder, Logger log, std::chrono::milliseconds timeout,
           Migrations migrations = store_migrations());
  ~Database();

  const Folder& folder() const { return folder_; }

  // Runs `work` in one transaction on a file of the current format, starting it again if the file was busy
  // or had to be set aside. Returns false if there is no database. Throws Error (storage).
  bool transact(Access access, const sql::Work& work);

  // Empties the file, which needs no room on the disk. Throws Error (storage).
  void truncate();

  // Logs `message` unless one with this `id` has been logged. Not for use inside `work`.
  void warn_once(const std::string& id, const std::string& message);

 private:
  struct Outcome;
  Outcome attempt(Access access, const sql::Work& work, bool may_wait, bool may_set_aside);
  // Starts a new database with the whole entries of that file. Returns the end of the warning.
  std::string recover_from(const std::string& damaged);
  bool connect(bool create);
  bool run(Access access, const sql::Work& work);

  Folder folder_;
  Logger log_;
  std::chrono::milliseconds timeout_;
  Migrations migrations_;

  std::optional<sql::Connection> connection_;
  std::optional<FileId> file_;  // that connection_ has open
  pid_t process_ = 0;           // that opened connection_
  bool page_cache_is_set_ = false;
  bool stalled_ = false;  // a wait has run out, and no write has succeeded since
  std::set<std::string> reported_;
};

}  // namespace kiln
