// The on-disk cache of plans, kernels and timings.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/compile_lock.h"
#include "cache/records.h"
#include "jit/support/logger.h"

namespace kiln {

// KILN_CACHE_DIR, else "kiln" in the user's cache folder; empty if the user has no home.
std::string default_cache_dir();

// A plan is removed if it matches any of these.
struct Removal {
  std::vector<Key> keys = {};
  bool all = false;
  std::optional<std::string> unless_build = {};
  std::optional<std::chrono::seconds> unused_for = {};
};

struct StoreOptions {
  // Whether to use other users' files in a folder that everyone can write; else if KILN_CACHE_TRUST=everyone.
  std::optional<bool> trust_others = {};
  // How long to wait for another's compile, and for another's transaction.
  std::chrono::milliseconds compile_patience = std::chrono::seconds(30);
  std::chrono::milliseconds busy_patience = std::chrono::seconds(20);
};

// Safe to share between threads, and to use on both sides of a fork. It creates nothing until it must write.
class Store {
 public:
  Store(std::string folder, Logger log, const StoreOptions& options = {});
  ~Store();

  const std::string& folder() const;

  // These serve a running job, so they never throw for trouble with storage: they warn, once for each
  // trouble, and report a miss. What they return has passed its checksum.
  std::optional<PlanRecord> find_plan(const Key& key);
  std::optional<Kernel> find_kernel(const Key& key);
  // Commits the plan and its kernels together, replacing any with the same keys. Returns why it could not.
  std::optional<std::string> put_plan(const PlanRecord& plan);
  std::optional<std::string> put_timing(const Timing& timing);
  // Waits until no other thread or process is compiling this key, or until a deadline.
  CompileLock lock(const Key& key);

  // These serve a person, and throw Error (storage). A cache that does not exist is an empty one, and
  // damaged entries are left out with a warning. `visit` runs with no lock held, in the order of the keys.
  void for_each_plan(const std::function<void(const PlanSummary&)>& visit);
  std::optional<PlanSummary> summary(const Key& key);
  std::vector<Timing> timings(const Key& problem);
  // Throws Error (invalid_argument) unless exactly one plan's key starts with `prefix`.
  Key resolve(std::string_view prefix);
  // Also removes the kernels that no plan uses any more (and with `all`, the timings), and gives the space
  // back. Returns the number of plans removed.
  std::int64_t remove(const Removal& removal);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kiln
