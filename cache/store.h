// The on-disk cache of plans, kernels, timings and pins.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/format/records.h"
#include "cache/local/compile_lock.h"
#include "jit/support/logger.h"

namespace kiln {

struct Tiers;

// KILN_CACHE_DIR, else "kiln" in the user's cache folder; empty if the user has no home.
std::string default_cache_dir();

// A plan is removed if it matches any of these.
struct Removal {
  std::vector<Key> keys = {};
  bool all = false;
  std::optional<std::string> unless_build = {};
  std::optional<std::chrono::seconds> unused_for = {};
};

struct Tally {
  std::int64_t plans = 0;
  std::int64_t timings = 0;
  std::int64_t pins = 0;

  bool operator==(const Tally&) const = default;
};

struct Verification {
  Tally whole;
  std::vector<std::string> damage;  // each names a file, and an entry if the rest of the file can be read
};

// What is left empty comes from the environment; see docs/cache.md.
struct StoreOptions {
  // Whether to use other users' files in a folder that everyone can write; else if KILN_CACHE_TRUST=everyone.
  std::optional<bool> trust_others = {};
  // How long to wait for another's compile, and for another's transaction.
  std::chrono::milliseconds compile_patience = std::chrono::seconds(30);
  std::chrono::milliseconds busy_patience = std::chrono::seconds(20);
  std::optional<std::int64_t> max_bytes = {};           // 0 for no cap; KILN_CACHE_MAX_SIZE
  std::optional<std::vector<std::string>> layers = {};  // bundles, or folders of them; KILN_CACHE_PATH
  std::optional<bool> shared = {};            // whether other hosts use the folder; KILN_CACHE_SHARED
  std::optional<std::string> temporary = {};  // where a shared folder's database goes; TMPDIR
  std::optional<std::string> remote = {};     // KILN_REMOTE
  std::chrono::milliseconds remote_patience = std::chrono::seconds(1);
};

// Safe to share between threads, and to use on both sides of a fork. It creates nothing until it must write.
class Store {
 public:
  // Throws Error (invalid_argument) for a setting that is not valid.
  Store(std::string folder, Logger log, const StoreOptions& options = {});
  ~Store();

  const std::string& folder() const;

  // These serve a running job, so they never throw for trouble with storage: they warn, once for each
  // trouble, and report a miss. What they return has passed its checksum.
  std::optional<PlanRecord> find_plan(const Key& key);
  std::optional<Kernel> find_kernel(const Key& key);
  // Oldest first.
  std::vector<Timing> find_timings(const Key& problem);
  // Commits the plan and its kernels together, replacing any with the same keys. Returns why it could not.
  std::optional<std::string> put_plan(const PlanRecord& plan);
  std::optional<std::string> put_timing(const Timing& timing);
  // For a plan that was found: puts it wherever put_plan would have, and it is missing.
  std::optional<std::string> share(const PlanRecord& plan);
  // Newest first.
  std::vector<Pin> pins();
  // Waits until no other thread or process is compiling this key, or until a deadline.
  CompileLock lock(const Key& key);

  // These serve a person, and throw Error (storage). A cache that does not exist is an empty one, and
  // damaged entries are left out with a warning. `visit` runs with no lock held, in the order of the keys.
  void for_each_plan(const std::function<void(const PlanSummary&)>& visit);
  std::optional<PlanSummary> summary(const Key& key);
  std::vector<Timing> timings(const Key& problem);
  // Throws Error (invalid_argument) unless exactly one plan's, or pin's, key starts with `prefix`.
  Key resolve(std::string_view prefix);
  Key resolve_pin(std::string_view prefix);
  // Also removes the kernels that no plan uses any more (and with `all`, the timings), and gives the space
  // back. Returns the number of plans removed.
  std::int64_t remove(const Removal& removal);
  // In one transaction, unless the folder is shared. Returns the number of pins removed.
  std::int64_t change_pins(const std::vector<Pin>& added, const std::vector<Key>& removed);

  // Reads every entry of the cache and its layers, and repairs nothing.
  Verification verify();
  // Writes the cache and its layers as one bundle. The file appears whole or not at all.
  Tally export_bundle(const std::string& path);
  // Of two timings of one thing, the later stays. A damaged bundle is refused before anything is merged.
  Tally import_bundle(const std::string& path);

 private:
  std::unique_ptr<Tiers> tiers_;
};

}  // namespace kiln
