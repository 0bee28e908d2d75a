// The store's commands that go through every entry: verifying, exporting, importing and starting afresh.
#include <llvm/Support/FileSystem.h>

#include <algorithm>
#include <climits>

#include "cache/store.h"
#include "jit/support/fail.h"

namespace kiln {

Verification Store::verify() {
  Verification result{.damage = layer_errors_};
  verify_file(database_file(Access::inspect), result);
  if (shared_) {
    // This host's database holds only copies.
    result.whole = {};
    for (const Kind kind : {Kind::plans, Kind::timings, Kind::pins}) {
      shared_->for_each(kind, [&](const SharedFolder::File& file) {
        const std::string path = shared_->path_of(kind, file.key);
        verify_file({path, [&](const sql::Work& work) { Bundle(path).read(work); }}, result);
      });
    }
  }
  for (Bundle& layer : layers_) verify_file(layer.file(), result);
  return result;
}

Tally Store::export_bundle(const std::string& path, const DraftObserver& observe) {
  const std::string target = resolve_path(path);
  check_replaceable(target);
  const auto refuse = [&](std::string_view reason) {
    fail(ErrorCode::storage, "{} was not written: {}", target, reason);
  };
  if (!layer_errors_.empty()) refuse(layer_errors_.front());
  const bool replaces = llvm::sys::fs::exists(target);
  const auto check_part = [&](const StoreError& error) {
    if (error && replaces) refuse(*error + "; a new file would get the rest");
  };
  check_part(pull_shared());
  const auto fill = [&](const AddEntries& add) {
    Tally written;
    const auto write = [&](const std::vector<Entry>& entries) {
      for (const Entry& entry : entries) written.count(entry);
      add(entries);
    };
    const auto copy = [&](const TableFile& file) {
      for_each_batch(file, [&](const Batch& batch) {
        for (const DamagedEntry& damage : batch.damage) {
          check_part(fmt::format("in {}, {}", file.name, damage.what()));
          warn_of_damage(file.name, damage);
        }
        write(batch.intact);
      });
    };
    // From the bottom up, so that the plan that a lookup would find is written last.
    for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) copy(layer->file());
    copy(database_file(Access::inspect));
    std::vector<Pin> all_pins;
    check_part(gather_pins(all_pins));
    write({all_pins.begin(), all_pins.end()});
    if (written == Tally()) refuse(fmt::format("the cache {} holds nothing", folder_));
  };
  write_bundle(target, fill, observe);
  return Bundle(target).count_entries();
}

Tally Store::import_bundle(const std::string& path) {
  Bundle bundle(resolve_path(path));
  const Tally tally = bundle.count_entries();

  // Pins come first, so that eviction spares their plans.
  std::vector<Pin> added;
  bundle.read([&](sql::Connection& connection) { added = read_pins(connection).intact; });
  for (const Pin& known : pins()) {
    std::erase_if(added, [&](const Pin& pin) { return pin.made <= known.made && pin.key() == known.key(); });
  }
  change_pins(added, {});
  merge_entries(bundle);
  return tally;
}

void Store::merge_entries(Bundle& bundle) {
  std::vector<Key> plans;
  const auto require = [](const StoreError& error) {
    if (error) fail(ErrorCode::storage, "the import did not finish: {}", *error);
  };
  for_each_batch(bundle.file(), [&](Batch& batch) {
    std::erase_if(batch.intact, [](const Entry& entry) { return std::holds_alternative<Pin>(entry); });
    std::set<Key> timed;
    for (Entry& entry : batch.intact) {
      if (auto* stored = std::get_if<StoredPlan>(&entry)) {
        stored->last_used = since_1970();
        plans.push_back(stored->plan.key);
        require(push_plan(stored->plan, false));
      } else {
        timed.insert(std::get<StoredTiming>(entry).timing.problem);
      }
    }
    if (!batch.intact.empty()) require(insert(batch.intact));
    for (const Key& problem : timed) require(push_timings(problem));
  });
  require_kept(plans);
}

// A folder's database from before it was shared is read as a layer. To remove anything from it, its entries
// must first move to where all hosts can.
void Store::carry_over() {
  if (!shared_ || layers_.empty() || layers_.front().name() != home_.database_path()) return;
  Bundle& earlier = layers_.front();
  if (llvm::sys::fs::exists(earlier.name())) {
    std::vector<Pin> earlier_pins;
    earlier.read([&](sql::Connection& connection) { earlier_pins = read_pins(connection).intact; });
    change_pins(earlier_pins, {});
    merge_entries(earlier);
    if (const std::error_code error = llvm::sys::fs::rename(earlier.name(), earlier.name() + ".carried-over"))
      fail(ErrorCode::storage, "cannot rename {}: {}", earlier.name(), error.message());
  }
  earlier.mark_superseded();
}

// The pins wait in memory, and in a bundle if some other disk has room.
std::vector<std::string> Store::start_afresh() {
  std::vector<std::string> keys;
  std::vector<Pin> kept;
  database_.transact(Access::read, [&](sql::Connection& connection) {
    keys = read_plan_keys(connection, "", INT_MAX);
    kept = read_pins(connection).intact;
  });
  const Folder spare = home_.on_this_host(*options_.temporary);
  const std::string backup = spare.path() + "/pins" + bundle_extension;
  const bool has_backup = !kept.empty() && !guard(backup, [&] {
    spare.create();
    spare.check_owners_up_from(backup);
    write_bundle(backup, [&](const AddEntries& add) { add({kept.begin(), kept.end()}); });
  });
  database_.truncate();
  try {
    if (!kept.empty()) change_pins(kept, {});
  } catch (const Error& error) {
    if (!has_backup) throw;
    fail(ErrorCode::storage, "{}; restore the pins with `kiln import {}`", error.what(), backup);
  }
  if (has_backup) llvm::sys::fs::remove(backup);
  return keys;
}

void Store::require_kept(const std::vector<Key>& plans) {
  if (!has_evicted_) return;
  const auto dropped = std::count_if(plans.begin(), plans.end(), [&](const Key& key) {
    bool is_kept = shared_ && shared_->has(Kind::plans, key);
    const auto look = [&](sql::Connection& connection) {
      is_kept = is_kept || read_last_use(connection, key);
    };
    if (!shared_) database_.transact(Access::read, look);
    for (auto layer = layers_.begin(); layer != layers_.end() && !is_kept; ++layer) layer->read(look);
    return !is_kept;
  });
  if (dropped == 0) return;
  fail(ErrorCode::storage,
       "{} of these {} plans do not fit in the cache {}, whose cap is {} MiB; raise KILN_CACHE_MAX_SIZE",
       dropped, plans.size(), folder_, *options_.max_bytes >> 20);
}

std::optional<std::string> Store::check_remote() {
  if (!redis_) return std::nullopt;
  redis_->has(Kind::plans, Key{});
  return redis_->name();
}

}  // namespace kiln
