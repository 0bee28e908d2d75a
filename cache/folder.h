// The cache folder: its files, whose they are, and setting a damaged one aside.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "cache/compile_lock.h"

namespace kiln {

// Tells a file from another that later takes its name.
struct FileId {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;

  bool operator==(const FileId&) const = default;
};

// Its functions throw Error (storage) with a reason that does not repeat the database's path.
class Folder {
 public:
  // An empty `path` stands for no folder at all. A relative one is resolved now.
  Folder(const std::string& path, bool trust_others);

  const std::string& database_path() const { return database_; }
  // Nothing if there is no database.
  std::optional<FileId> database_id() const;

  void create() const;

  // Each throws if another user could have planted the file: cubins are code, and a journal rewrites them.
  void check_database_owner() const;
  void check_journal_owner() const;

  // Gives a lock that is not held if the lock file cannot be had.
  CompileLock lock(const Key& key, std::chrono::milliseconds patience) const;

  // Renames the database and returns its new path, unless another process has already replaced it.
  std::optional<std::string> set_aside(FileId damaged) const;

 private:
  void check_owner(const std::string& path) const;
  void check_owners_up_from(const std::string& path) const;

  std::string path_;
  std::string database_;
  bool trust_others_;
};

}  // namespace kiln
