// The store's settings, and their defaults from the environment.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

// KILN_CACHE_DIR, else "kiln" in the user's cache folder; empty if the user has no home.
std::string default_cache_dir();

// What is left empty comes from the environment; see docs/cache.md.
struct StoreOptions {
  // Whether to use other users' files in a folder that everyone can write; else if KILN_CACHE_TRUST=everyone.
  std::optional<bool> trust_others = {};
  // How long to wait for another's compile, and for another's transaction.
  std::chrono::milliseconds compile_timeout = std::chrono::seconds(30);
  std::chrono::milliseconds busy_timeout = std::chrono::seconds(20);
  std::optional<std::int64_t> max_bytes = {};           // 0 for no cap; KILN_CACHE_MAX_SIZE
  std::optional<std::vector<std::string>> layers = {};  // bundles, or folders of them; KILN_CACHE_PATH
  std::optional<bool> shared = {};            // whether other hosts use the folder; KILN_CACHE_SHARED
  std::optional<std::string> temporary = {};  // where a shared folder's database goes; TMPDIR
  std::optional<std::string> remote = {};     // KILN_REMOTE
  std::chrono::milliseconds remote_timeout = std::chrono::seconds(1);
};

// Fills all that is empty but `shared`, which may stay so. Throws Error (invalid_argument).
StoreOptions with_environment(StoreOptions options);

}  // namespace kiln
