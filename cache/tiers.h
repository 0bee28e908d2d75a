// What lies behind a Store: its database, the layers under it, and the shelves that other machines use.
#pragma once

#include <deque>
#include <set>

#include "cache/format/bundle.h"
#include "cache/local/database.h"
#include "cache/remote/shared_folder.h"
#include "cache/store.h"

namespace kiln {

// A hit records its time only if the stored one is this old, so that nearly all hits only read.
inline constexpr std::chrono::seconds use_resolution = std::chrono::hours(1);

// Safe to share between threads. Where a function does not say that it throws, trouble is one warning.
struct Tiers {
  using Trouble = std::optional<std::string>;
  using Work = Database::Work;

  // `settings` come from with_environment().
  Tiers(std::string path, Logger log, StoreOptions settings);

  // Runs `work`, which uses the file or the shelf named `place`, and returns why it failed.
  Trouble guard(const std::string& place, const std::function<void()>& work);
  void report(const std::string& place, const DamagedEntry& damage);

  // One transaction on the database.
  Trouble serve(Access access, const Work& work);
  // Reads the database and then each layer, until `look` returns true.
  void search(const std::function<bool(sql::Connection&)>& look);
  // Runs `read` on the database, which throws Error (storage), and then on each layer. It may return damage
  // that it has passed over.
  void survey(const std::function<std::optional<DamagedEntry>(sql::Connection&)>& read);
  // Runs `work` on a shelf's bundle, if it has one under this key.
  void fetch(RemoteBackend& shelf, RemoteBackend::Kind kind, const Key& key, const Work& work);

  // Merges the entries into the database, and keeps it under its cap.
  Trouble keep(const std::vector<Entry>& entries);
  // Copies a plan and its timings from a shelf into the database.
  std::optional<PlanRecord> pull_plan(RemoteBackend& shelf, const Key& key, std::int64_t last_used);
  void pull_timings(RemoteBackend& shelf, const Key& problem);
  // Brings the database up to date with the shared folder, if there is one. Throws Error (storage).
  void pull_shared();

  // These return only the shared folder's trouble: the remote tier is never needed.
  Trouble push_plan(const PlanRecord& plan, bool only_if_missing);
  Trouble push_timings(const Key& problem);

  std::vector<Pin> pins();
  std::set<std::string> pin_keys();

  const std::string folder;
  const StoreOptions options;
  const Folder home;
  const std::unique_ptr<SharedFolder> shared;  // if other hosts use `home`; the database is then elsewhere
  const std::unique_ptr<RemoteBackend> remote;
  std::vector<RemoteBackend*> shelves;  // those two
  Database database;
  std::deque<Bundle> layers;
  std::vector<std::string> unreadable_layers;  // why, for each

 private:
  void open_layer(const std::string& path);
  Trouble on_each_shelf(const std::function<void(RemoteBackend&)>& work);
  void trim_shared(const Key& newest);
  void warn_if_thrashing(std::int64_t evicted_last_use);
};

}  // namespace kiln
