// The database and the layers under it, and what becomes of their troubles.
#include "cache/tiers.h"

#include <llvm/Support/FileSystem.h>

#include <algorithm>

#include "cache/local/eviction.h"
#include "cache/remote/redis.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

namespace fs = llvm::sys::fs;

// The bundles in a folder, by name, or else `path` itself.
std::vector<std::string> bundles_at(const std::string& path) {
  if (!fs::is_directory(path)) return {path};
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::directory_iterator file(path, error), end; !error && file != end; file.increment(error)) {
    if (file->path().ends_with(bundle_extension)) paths.push_back(file->path());
  }
  std::sort(paths.begin(), paths.end());
  // Opening the folder as a bundle then says that it is none.
  return paths.empty() ? std::vector{path} : paths;
}

}  // namespace

Tiers::Tiers(std::string path, Logger log, StoreOptions settings)
    : folder(std::move(path)),
      options(std::move(settings)),
      home(folder, *options.trust_others),
      shared(!home.path().empty() && (options.shared ? *options.shared : home.is_shared())
                 ? std::make_unique<SharedFolder>(home)
                 : nullptr),
      remote(options.remote->empty()
                 ? nullptr
                 : redis_backend(RedisAddress::parse(*options.remote), options.remote_patience)),
      database(shared ? home.on_this_host(*options.temporary) : home, std::move(log), options.busy_patience) {
  if (shared) shelves.push_back(shared.get());
  if (remote) shelves.push_back(remote.get());
  for (const std::string& layer : *options.layers) {
    for (const std::string& bundle : bundles_at(resolve_path(layer))) open_layer(bundle);
  }
}

void Tiers::open_layer(const std::string& path) {
  const Trouble trouble = guard(path, [&] {
    home.check_owners_up_from(path);
    layers.emplace_back(path);
  });
  if (trouble) unreadable_layers.push_back(*trouble);
}

Tiers::Trouble Tiers::guard(const std::string& place, const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const DamagedEntry& damage) {
    report(place, damage);
    return damage.what();
  } catch (const Error& error) {
    // The shared folder's messages name its many files.
    database.warn_once(shared && place == shared->name() ? place : error.what(), error.what());
    return error.what();
  }
}

void Tiers::report(const std::string& place, const DamagedEntry& damage) {
  database.warn_once("damage in " + place,
                     fmt::format("in the cache {}, {}; Kiln goes on without it", place, damage.what()));
}

Tiers::Trouble Tiers::serve(Access access, const Work& work) {
  return guard(database.folder().database_path(), [&] { database.transact(access, work); });
}

void Tiers::search(const std::function<bool(sql::Connection&)>& look) {
  bool found = false;
  const Work work = [&](sql::Connection& connection) { found = look(connection); };
  serve(Access::read, work);
  for (Bundle& layer : layers) {
    if (!found) guard(layer.name(), [&] { layer.read(work); });
  }
}

void Tiers::survey(const std::function<std::optional<DamagedEntry>(sql::Connection&)>& read) {
  std::optional<DamagedEntry> damage;
  const Work work = [&](sql::Connection& connection) {
    try {
      damage = read(connection);
    } catch (const DamagedEntry& entry) {
      damage = entry;
    }
  };
  database.transact(Access::read, work);
  if (damage) report(database.folder().database_path(), *damage);
  for (Bundle& layer : layers) {
    if (!guard(layer.name(), [&] { layer.read(work); }) && damage) report(layer.name(), *damage);
  }
}

Tiers::Trouble Tiers::keep(const std::vector<Entry>& entries) {
  const std::int64_t max_bytes = *options.max_bytes;
  bool is_full = false;
  Trouble trouble = serve(Access::create, [&](sql::Connection& connection) {
    for (const Entry& entry : entries) merge(connection, entry);
    is_full = max_bytes > 0 && used_bytes(connection) > max_bytes;
  });
  if (trouble || !is_full) return trouble;

  std::set<std::string> kept = pin_keys();
  for (const Entry& entry : entries) {
    if (const auto* stored = std::get_if<StoredPlan>(&entry)) kept.insert(stored->plan.key.hex());
  }
  std::int64_t last_use = 0;
  serve(Access::change, [&](sql::Connection& connection) { last_use = evict(connection, max_bytes, kept); });
  warn_if_thrashing(last_use);
  return std::nullopt;
}

void Tiers::warn_if_thrashing(std::int64_t evicted_last_use) {
  if (evicted_last_use <= since_1970() - use_resolution.count()) return;
  database.warn_once("thrashing",
                     fmt::format("the cache {} is at its cap of {} MiB, and is dropping plans that were used "
                                 "within the last hour; raise KILN_CACHE_MAX_SIZE",
                                 folder, *options.max_bytes >> 20));
}

std::vector<Pin> Tiers::pins() {
  std::vector<Pin> all;
  const auto gather = [&](sql::Connection& connection) {
    Found<Pin> found = read_pins(connection);
    std::move(found.whole.begin(), found.whole.end(), std::back_inserter(all));
    if (found.damage) throw DamagedEntry(*found.damage);
    return false;
  };
  search(gather);
  if (shared) {
    guard(shared->name(), [&] {
      shared->for_each(RemoteBackend::Kind::pins, [&](const SharedFolder::File& file) {
        fetch(*shared, RemoteBackend::Kind::pins, file.key, gather);
      });
    });
  }
  // Ties are broken by contents, so that all processes agree.
  std::sort(all.begin(), all.end(), [](const Pin& a, const Pin& b) {
    return std::tie(b.made, a.graph, a.gpu, a.sizes, a.plan) <
           std::tie(a.made, b.graph, b.gpu, b.sizes, b.plan);
  });
  std::set<Key> seen;
  std::erase_if(all, [&](const Pin& pin) { return !seen.insert(pin.key()).second; });
  return all;
}

std::set<std::string> Tiers::pin_keys() {
  std::set<std::string> keys;
  for (const Pin& pin : pins()) keys.insert(pin.key().hex());
  return keys;
}

}  // namespace kiln
