// The calls that go through whole files: verifying, exporting and importing.
#include <llvm/Support/FileSystem.h>

#include "cache/tiers.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

// Runs its argument on one file, if that exists.
using Source = std::function<void(const Tiers::Work&)>;

Source source_of(Bundle& bundle) {
  return [&](const Tiers::Work& work) { bundle.read(work); };
}

Source source_of(Database& database, Access access) {
  return [&database, access](const Tiers::Work& work) { database.transact(access, work); };
}

// `visit` runs with no lock held.
void for_each_page(const Source& source, const std::function<void(Page&)>& visit) {
  for (std::optional<Page::Cursor> cursor = Page::Cursor{}; cursor;) {
    Page page;
    source([&](sql::Connection& connection) { page = read_page(connection, *cursor); });
    visit(page);
    cursor = page.next;
  }
}

void examine(const std::string& name, const Source& source, Verification& result) {
  try {
    source(check_structure);
    for_each_page(source, [&](const Page& page) {
      for (const Entry& entry : page.whole) {
        result.whole.plans += std::holds_alternative<StoredPlan>(entry) ? 1 : 0;
        result.whole.timings += std::holds_alternative<StoredTiming>(entry) ? 1 : 0;
        result.whole.pins += std::holds_alternative<Pin>(entry) ? 1 : 0;
      }
      for (const DamagedEntry& damage : page.damage)
        result.damage.push_back(fmt::format("in {}, {}", name, damage.what()));
    });
  } catch (const Error& error) {
    result.damage.emplace_back(error.what());
  }
}

// Throws Error (storage) unless all of it is whole.
Tally count_entries(Bundle& bundle) {
  Verification result;
  examine(bundle.name(), source_of(bundle), result);
  if (!result.damage.empty()) fail(ErrorCode::storage, "{}", result.damage.front());
  return result.whole;
}

// A slip such as `kiln export graph.json` must not cost the file.
void check_replaceable(const std::string& path) {
  llvm::sys::fs::file_status status;
  if (llvm::sys::fs::status(path, status) || (is_regular_file(status) && status.getSize() == 0)) return;
  try {
    Bundle existing(path);
  } catch (const Error&) {
    fail(ErrorCode::invalid_argument,
         "{} exists and is not a bundle of this Kiln; remove it, or choose another name", path);
  }
}

void require(const Tiers::Trouble& trouble) {
  if (trouble) fail(ErrorCode::storage, "the import did not finish: {}", *trouble);
}

}  // namespace

Verification Store::verify() {
  Verification result{.damage = tiers_->unreadable_layers};
  examine(tiers_->database.folder().database_path(), source_of(tiers_->database, Access::inspect), result);
  if (const SharedFolder* shared = tiers_->shared.get()) {
    // This host's database holds only copies.
    result.whole = {};
    for (const RemoteBackend::Kind kind :
         {RemoteBackend::Kind::plans, RemoteBackend::Kind::timings, RemoteBackend::Kind::pins}) {
      shared->for_each(kind, [&](const SharedFolder::File& file) {
        const std::string path = shared->path_of(kind, file.key);
        examine(
            path, [&](const Tiers::Work& work) { Bundle(path).read(work); }, result);
      });
    }
  }
  for (Bundle& layer : tiers_->layers) examine(layer.name(), source_of(layer), result);
  return result;
}

Tally Store::export_bundle(const std::string& path) {
  const std::string target = resolve_path(path);
  check_replaceable(target);
  tiers_->pull_shared();
  write_bundle(target, [&](const AddEntries& add) {
    const auto copy = [&](const std::string& name, const Source& source) {
      for_each_page(source, [&](const Page& page) {
        for (const DamagedEntry& damage : page.damage) tiers_->report(name, damage);
        add(page.whole);
      });
    };
    // From the bottom up, so that the plan that a look-up would find is written last.
    for (auto layer = tiers_->layers.rbegin(); layer != tiers_->layers.rend(); ++layer)
      copy(layer->name(), source_of(*layer));
    copy(tiers_->database.folder().database_path(), source_of(tiers_->database, Access::read));
    const std::vector<Pin> all_pins = pins();
    add({all_pins.begin(), all_pins.end()});
  });
  Bundle written(target);
  return count_entries(written);
}

Tally Store::import_bundle(const std::string& path) {
  Bundle bundle(resolve_path(path));
  const Tally tally = count_entries(bundle);

  // Pins come first, so that the cap spares their plans.
  std::vector<Pin> added;
  bundle.read([&](sql::Connection& connection) { added = read_pins(connection).whole; });
  for (const Pin& known : pins()) {
    std::erase_if(added, [&](const Pin& pin) { return pin.made <= known.made && pin.key() == known.key(); });
  }
  change_pins(added, {});

  for_each_page(source_of(bundle), [&](Page& page) {
    std::erase_if(page.whole, [](const Entry& entry) { return std::holds_alternative<Pin>(entry); });
    std::set<Key> timed;
    for (Entry& entry : page.whole) {
      if (auto* stored = std::get_if<StoredPlan>(&entry)) {
        stored->last_used = since_1970();
        require(tiers_->push_plan(stored->plan, false));
      } else {
        timed.insert(std::get<StoredTiming>(entry).timing.problem);
      }
    }
    if (!page.whole.empty()) require(tiers_->keep(page.whole));
    for (const Key& problem : timed) require(tiers_->push_timings(problem));
  });
  return tally;
}

}  // namespace kiln
