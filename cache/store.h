// The persistent cache of plans, kernels, timings and pins: a local database, read-only layers under it, and
// remote backends.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <set>

#include "cache/format/bundle.h"
#include "cache/local/eviction.h"
#include "cache/remote/shared_folder.h"
#include "cache/settings.h"

namespace kiln {

// Why something was not stored, or nothing if it was.
using StoreError = std::optional<std::string>;

// Safe to share between threads, and to use on both sides of a fork. It creates nothing until it must write.
class Store {
 public:
  // Throws Error (invalid_argument) for a setting that is not valid.
  Store(std::string folder, Logger log, const StoreOptions& options = {});

  const std::string& folder() const { return folder_; }

  // These serve a running job, so a storage error never throws: it is logged once as a warning, and is a
  // miss. What they return has passed its checksum.
  std::optional<PlanRecord> find_plan(const Key& key);
  std::optional<Kernel> find_kernel(const Key& key);
  // Oldest first.
  std::vector<Timing> find_timings(const Key& problem);
  // Commits the plan and its kernels together, replacing any with the same keys.
  StoreError put_plan(const PlanRecord& plan);
  StoreError put_timing(const Timing& timing);
  // For a plan that was found: puts it wherever put_plan would have, and it is missing.
  StoreError share(const PlanRecord& plan);
  // Newest first.
  std::vector<Pin> pins();
  // Waits until no other thread or process is compiling this key, or until a deadline.
  CompileLock lock(const Key& key);

  // These serve commands, and throw Error (storage). A cache that does not exist is an empty one, and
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
  // Writes the cache and its layers as one bundle. The file appears whole or not at all, and not if the cache
  // is empty or a part of it cannot be read.
  Tally export_bundle(const std::string& path, const DraftObserver& observe = {});
  // Of two timings of one thing, the later stays. A damaged bundle is refused before anything is merged.
  Tally import_bundle(const std::string& path);
  // Throws if the size cap has evicted any of these plans.
  void require_kept(const std::vector<Key>& plans);
  // The name of the Redis server, if one is set. Throws unless it answers.
  std::optional<std::string> check_remote();

 private:
  using Kind = RemoteBackend::Kind;

  // Runs `work`, which uses the file or the backend named `place`, and turns its error into a warning.
  StoreError guard(const std::string& place, const std::function<void()>& work);
  void warn_of_damage(const std::string& place, const DamagedEntry& damage);

  TableFile database_file(Access access);
  StoreError try_transact(Access access, const sql::Work& work);
  // Reads the database and then each layer, until `found` returns true. Errors are warnings.
  void search(const std::function<bool(sql::Connection&)>& found);
  // Reads the database, whose errors are thrown, and then each layer. `read` may return damage that it
  // skipped.
  void read_all(const std::function<std::optional<DamagedEntry>(sql::Connection&)>& read);
  // Oldest first, with only the latest of each measurement.
  std::vector<Timing> local_timings(const Key& problem);
  // Adds what the plan's own file cannot know.
  void complete(PlanSummary& plan, const std::set<std::string>& pins);
  // Fills `all` as pins() does, and returns why it lacks a pin of the shared folder.
  StoreError gather_pins(std::vector<Pin>& all);
  std::set<std::string> pin_keys();
  void record_use(const Key& key);

  // Stores a bundle's plans and timings.
  void merge_entries(Bundle& bundle);
  void carry_over();
  // Empties the database of all but its pins, with no journal. Returns the keys of the plans that it had.
  std::vector<std::string> start_afresh();

  // Merges the entries into the database, and keeps it under its cap.
  StoreError insert(const std::vector<Entry>& entries);
  void evict_shared(const Key& newest);
  void note_eviction(std::int64_t last_use);

  // Runs `work` on a backend's bundle, if it has one under this key.
  StoreError fetch(RemoteBackend& backend, Kind kind, const Key& key, const sql::Work& work);
  // These copy from a backend into the database. A plan brings its timings.
  std::optional<PlanRecord> pull_plan(RemoteBackend& backend, const Key& key, std::int64_t last_used);
  StoreError pull_timings(RemoteBackend& backend, const Key& problem);
  // Returns why the database still lacks a plan or a timing of the shared folder.
  StoreError pull_shared();
  // These return only the shared folder's error, since nothing depends on Redis.
  StoreError on_each_backend(const std::function<void(RemoteBackend&)>& work);
  StoreError push_plan(const PlanRecord& plan, bool only_if_missing);
  StoreError push_timings(const Key& problem);

  const std::string folder_;
  const StoreOptions options_;
  const Folder home_;
  const std::unique_ptr<SharedFolder> shared_;  // if other hosts use home_; the database is then elsewhere
  const std::unique_ptr<RemoteBackend> redis_;
  std::vector<RemoteBackend*> backends_;  // those two
  Database database_;
  std::deque<Bundle> layers_;
  std::vector<std::string> layer_errors_;  // of those that did not open
  std::atomic<bool> has_evicted_ = false;
};

}  // namespace kiln
