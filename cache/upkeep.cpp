// The calls that serve a person: listing, finding by prefix, removing and pinning.
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <map>

#include "cache/local/eviction.h"
#include "cache/tiers.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Damage = std::optional<DamagedEntry>;

// Plans read in one transaction by for_each_plan.
constexpr int page_size = 128;

std::vector<std::string> keys_after(sql::Connection& connection, std::string_view after, int most) {
  std::vector<std::string> keys;
  sql::Rows row = connection.query("SELECT key FROM plans WHERE key > ? ORDER BY key LIMIT ?", after, most);
  while (row.next()) {
    // Paging through such an index might never end.
    if (row.bytes(0) <= (keys.empty() ? after : std::string_view(keys.back()))) {
      throw sql::Failure(sql::Failure::Kind::damaged, "its index is out of order");
    }
    keys.push_back(row.text(0));
  }
  return keys;
}

// Oldest first, with only the latest of each thing.
std::vector<Timing> timings_here(Tiers& tiers, const Key& problem) {
  std::vector<StoredTiming> stored;
  tiers.survey([&](sql::Connection& connection) {
    const Found<StoredTiming> found = read_timings(connection, problem);
    stored.insert(stored.end(), found.whole.begin(), found.whole.end());
    return found.damage;
  });
  std::stable_sort(stored.begin(), stored.end(),
                   [](const auto& a, const auto& b) { return a.measured < b.measured; });
  std::vector<Timing> timings;
  for (const StoredTiming& each : stored) {
    std::erase_if(timings, [&](const Timing& older) { return each.timing.repeats(older); });
    timings.push_back(each.timing);
  }
  return timings;
}

// Adds what the plan's own file cannot know.
void complete(Tiers& tiers, const std::set<std::string>& pins, PlanSummary& plan) {
  if (!pins.contains(plan.pin)) plan.pin.clear();
  if (!tiers.layers.empty()) plan.take_times(timings_here(tiers, plan.problem));
}

std::string key_digits(std::string_view prefix, std::string_view noun) {
  std::string digits = llvm::StringRef(prefix).lower();
  if (digits.empty() || digits.size() > 32 ||
      digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail(ErrorCode::invalid_argument, "{} is not a {}'s key, which is up to 32 hexadecimal digits",
         quote(prefix), noun);
  }
  return digits;
}

Key only_match(const std::set<Key>& matches, std::string_view prefix, std::string_view noun) {
  if (matches.empty())
    fail(ErrorCode::invalid_argument, "no cached {} has a key that starts with {}", noun, prefix);
  if (matches.size() > 1) {
    fail(ErrorCode::invalid_argument,
         "several {}s have keys that start with {}, such as {} and {}; give more digits", noun, prefix,
         matches.begin()->hex(), matches.rbegin()->hex());
  }
  return *matches.begin();
}

}  // namespace

void Store::for_each_plan(const std::function<void(const PlanSummary&)>& visit) {
  tiers_->pull_shared();
  const std::set<std::string> pins = tiers_->pin_keys();
  for (std::optional<std::string> after = ""; after;) {
    std::map<std::string, PlanSummary> page;
    // The page is whole only up to where the first file that has more left off.
    std::optional<std::string> last;
    tiers_->survey([&](sql::Connection& connection) {
      Damage damage;
      const std::vector<std::string> keys = keys_after(connection, *after, page_size);
      if (keys.size() == page_size && (!last || keys.back() < *last)) last = keys.back();
      for (const std::string& key : keys) {
        try {
          if (auto plan = read_summary(connection, key)) page.emplace(key, std::move(*plan));
        } catch (const DamagedEntry& entry) {
          damage = entry;
        }
      }
      return damage;
    });
    for (auto& [key, plan] : page) {
      if (last && key > *last) break;
      complete(*tiers_, pins, plan);
      visit(plan);
    }
    after = last;
  }
}

std::optional<PlanSummary> Store::summary(const Key& key) {
  std::optional<PlanSummary> plan;
  tiers_->survey([&](sql::Connection& connection) {
    if (!plan) plan = read_summary(connection, key.hex());
    return Damage();
  });
  if (plan) complete(*tiers_, plan->pin.empty() ? std::set<std::string>() : tiers_->pin_keys(), *plan);
  return plan;
}

std::vector<Timing> Store::timings(const Key& problem) {
  for (RemoteBackend* shelf : tiers_->shelves) tiers_->pull_timings(*shelf, problem);
  return timings_here(*tiers_, problem);
}

Key Store::resolve(std::string_view prefix) {
  const std::string digits = key_digits(prefix, "plan");
  tiers_->pull_shared();
  std::set<Key> matches;
  tiers_->survey([&](sql::Connection& connection) {
    sql::Rows row = connection.query("SELECT key FROM plans WHERE key >= ? AND key < ? ORDER BY key LIMIT 2",
                                     digits, digits + "g");
    while (row.next()) {
      if (const auto key = Key::from_hex(row.bytes(0))) matches.insert(*key);
    }
    return Damage();
  });
  return only_match(matches, prefix, "plan");
}

Key Store::resolve_pin(std::string_view prefix) {
  const std::string digits = key_digits(prefix, "pin");
  // A damaged pin is not listed, but its warning gives its whole key.
  if (const auto key = Key::from_hex(digits)) return *key;
  std::set<Key> matches;
  for (const Pin& pin : pins()) {
    if (pin.key().hex().starts_with(digits)) matches.insert(pin.key());
  }
  return only_match(matches, prefix, "pin");
}

std::int64_t Store::remove(const Removal& removal) {
  if (!removal.all) tiers_->pull_shared();
  std::vector<std::string> keys;
  if (!tiers_->database.transact(
          Access::change, [&](sql::Connection& connection) { keys = delete_plans(connection, removal); })) {
    keys.clear();
  }
  const SharedFolder* shared = tiers_->shared.get();
  if (shared == nullptr) return std::ssize(keys);

  std::set<std::string> removed(keys.begin(), keys.end());
  shared->for_each(RemoteBackend::Kind::plans, [&](const SharedFolder::File& file) {
    if (removal.all) removed.insert(file.key.hex());
    if (removed.contains(file.key.hex())) shared->erase(RemoteBackend::Kind::plans, file.key);
  });
  if (removal.all) {
    shared->for_each(RemoteBackend::Kind::timings, [&](const SharedFolder::File& file) {
      shared->erase(RemoteBackend::Kind::timings, file.key);
    });
  }
  return std::ssize(removed);
}

std::int64_t Store::change_pins(const std::vector<Pin>& added, const std::vector<Key>& removed) {
  std::int64_t count = 0;
  // They are kept in no host's database, where removing them would not reach.
  if (SharedFolder* shared = tiers_->shared.get()) {
    for (const Pin& pin : added) shared->put(RemoteBackend::Kind::pins, pin.key(), pack({pin}));
    for (const Key& key : removed) count += shared->erase(RemoteBackend::Kind::pins, key) ? 1 : 0;
    return count;
  }
  tiers_->database.transact(added.empty() ? Access::change : Access::create,
                            [&](sql::Connection& connection) {
                              count = 0;
                              for (const Pin& pin : added) write_pin(connection, pin);
                              for (const Key& key : removed)
                                count += connection.change("DELETE FROM pins WHERE key = ?", key.hex());
                            });
  return count;
}

}  // namespace kiln
