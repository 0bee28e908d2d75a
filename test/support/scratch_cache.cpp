// Makes, inspects and removes scratch caches.
#include "test/support/scratch_cache.h"

#include <doctest/doctest.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "cache/local/sqlite.h"
#include "test/support/sample_plans.h"

namespace kiln {

std::string file_bytes(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void set_file_bytes(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<PlanSummary> all_plans(Store& store) {
  std::vector<PlanSummary> plans;
  store.for_each_plan([&](const PlanSummary& plan) { plans.push_back(plan); });
  return plans;
}

bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// Every user can reach /tmp, which is not so for TMPDIR.
ScratchCache::ScratchCache() : root("/tmp/kiln-test-XXXXXX") {
  REQUIRE(mkdtemp(root.data()) != nullptr);
  chmod(root.c_str(), 0755);
  folder = root + "/cache";
  database = folder + "/kiln.db";
}

ScratchCache::~ScratchCache() {
  chmod(root.c_str(), 0700);
  chmod(folder.c_str(), 0700);
  std::error_code ignored;
  std::filesystem::remove_all(root, ignored);
}

Store ScratchCache::open(const StoreOptions& options) {
  const auto keep = [this](LogLevel, std::string_view message) { warnings.emplace_back(message); };
  return {folder, Logger(LogLevel::warning, keep), options};
}

void ScratchCache::fill(int count) {
  Store store = open();
  for (int number = 0; number < count; ++number)
    REQUIRE(store.put_plan(sample_plan(number)).value_or("") == "");
}

void ScratchCache::run_sql(const std::string& statements) const {
  mkdir(folder.c_str(), 0700);
  sql::Connection(database, true).run_script(statements);
}

std::int64_t ScratchCache::ask_sql(const char* statement) const {
  return sql::Connection(database, false).integer(statement);
}

std::vector<std::string> ScratchCache::files() const {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

bool ScratchCache::warned_once(const std::string& about) const {
  if (warnings.size() == 1 && mentions(warnings[0], about)) return true;
  MESSAGE("the warnings were: ", join(warnings, " | "));
  return false;
}

}  // namespace kiln
