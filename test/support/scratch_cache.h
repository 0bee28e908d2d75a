// A cache for one test, and ways to look into it.
#pragma once

#include <string>
#include <vector>

#include "cache/store.h"

namespace kiln {

std::string file_bytes(const std::string& path);
void set_file_bytes(const std::string& path, const std::string& bytes);
std::vector<PlanSummary> all_plans(Store& store);
bool mentions(const std::string& text, const std::string& part);

// A cache folder that does not exist yet, in a temporary one, and the warnings of the stores opened on it.
struct ScratchCache {
  ScratchCache();
  ScratchCache(const ScratchCache&) = delete;
  ~ScratchCache();

  Store open(const StoreOptions& options = {});
  // Stores the samples 0 to count - 1.
  void fill(int count);
  // Goes to the file behind Kiln's back.
  void run_sql(const std::string& statements) const;
  std::int64_t ask_sql(const char* statement) const;
  std::vector<std::string> files() const;
  bool warned_once(const std::string& about) const;

  std::string root;
  std::string folder;
  std::string database;
  std::vector<std::string> warnings;
};

}  // namespace kiln
