// The cache folder: its files, their owners, and the locks on compiling.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <system_error>

#include "jit/support/hash.h"

namespace kiln {

// A lock on one byte of a file, which the operating system drops when its holder dies. It only saves work:
// whoever fails to get it goes on and compiles.
class CompileLock {
 public:
  CompileLock() = default;
  CompileLock(const std::string& path, const Key& key, std::chrono::milliseconds timeout);
  CompileLock(CompileLock&& other) noexcept;
  CompileLock& operator=(CompileLock&& other) noexcept;
  ~CompileLock();

  bool held() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

// Tells a file from another that later takes its name.
struct FileId {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;

  bool operator==(const FileId&) const = default;
};

// Absolute, with a leading "~" expanded. Empty if `path` is.
std::string resolve_path(const std::string& path);

// By the type that statfs gives. Only on these do SQLite's locks reach everyone who can open the file.
bool is_local_file_system(std::uint32_t type);

// `path` is absolute. Under a setgid folder that its group can write, the group gets the owner's rights.
std::error_code create_folders(const std::string& path, unsigned mode);

// Its functions throw Error (storage) with a reason that does not repeat the database's path.
class Folder {
 public:
  // An empty `path` stands for no folder at all. A relative one is resolved now.
  Folder(const std::string& path, bool trust_others);

  const std::string& path() const { return path_; }
  const std::string& database_path() const { return database_; }
  // Nothing if there is no database.
  std::optional<FileId> database_id() const;

  void create() const;
  // Lets the group of a setgid folder write a new database.
  void share_database() const;

  // Each throws if another user could have planted the file: cubins are code, and a journal rewrites them.
  void check_owners_up_from(const std::string& path) const;
  void check_journal_owner() const;

  // Whether other hosts may use it: its file system is not known to be local, or they have published bundles
  // in it.
  bool is_shared() const;
  std::string bundles_path() const { return path_ + "/bundles"; }
  // The folder that takes this one's place on this host, under `temporary` if that is a local one.
  Folder on_this_host(const std::string& temporary) const;

  // Gives a lock that is not held if the lock file cannot be had.
  CompileLock lock(const Key& key, std::chrono::milliseconds timeout) const;

  // Renames the database and returns its new path, unless another process has already replaced it.
  std::optional<std::string> set_aside(FileId damaged) const;

 private:
  void check_owner(const std::string& path) const;

  std::string path_;
  std::string database_;
  bool trust_others_;
};

}  // namespace kiln
