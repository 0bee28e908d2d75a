// A bundle: an immutable file with the cache's tables, which is read with no lock.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cache/local/database.h"
#include "cache/local/tables.h"

namespace kiln {

inline constexpr const char* bundle_extension = ".kiln";

// Safe to share between threads. Its functions throw Error (storage), naming the bundle.
class Bundle {
 public:
  // Opens the file `name`, or else reads `image`. An older format is brought up to date in memory.
  explicit Bundle(std::string name, std::optional<std::string_view> image = {},
                  Migrations migrations = store_migrations());
  // The database of a folder that is now shared, read as a bundle is.
  Bundle(std::string name, FileKind kind);
  ~Bundle();

  const std::string& name() const { return name_; }
  void read(const sql::Work& work);
  TableFile file() {
    return {name_, [this](const sql::Work& work) { read(work); }};
  }
  // Gives its descriptor back. Each read then opens the file anew.
  void close();
  // From now on it reads as if it were empty.
  void mark_superseded();
  // Throws unless every entry is intact.
  Tally count_entries();

 private:
  sql::Connection open(std::optional<std::string_view> image = {}) const;

  std::string name_;
  FileKind kind_ = FileKind::bundle;
  Migrations migrations_ = store_migrations();
  bool is_superseded_ = false;
  std::optional<sql::Connection> connection_;
};

// The bundles in a folder, by name, or else `path` itself.
std::vector<std::string> bundles_at(const std::string& path);

// The bytes of a bundle of a few entries.
std::string pack(const std::vector<Entry>& entries);

// Throws Error (invalid_argument) if `path` holds anything but a bundle, so that a slip such as
// `kiln export graph.json` does not cost the file.
void check_replaceable(const std::string& path);

// Learns the name of a temporary file, so that a program can remove it on a signal.
using DraftObserver = std::function<void(const std::string& draft)>;

// Writes a bundle of any size: `fill` passes its entries, some at a time, to the function that it is given.
using AddEntries = std::function<void(const std::vector<Entry>&)>;
void write_bundle(const std::string& path, const std::function<void(const AddEntries&)>& fill,
                  const DraftObserver& observe = {});

// Has `write` fill a temporary file, which then takes `path` in one step, with the mode of any file that was
// there. Throws Error (storage).
void publish_file(const std::string& path,
                  const std::function<void(int descriptor, const std::string& draft)>& write);

}  // namespace kiln
