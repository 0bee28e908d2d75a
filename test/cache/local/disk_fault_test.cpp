// Failed writes and sudden death at every point of a transaction, injected through a SQLite VFS.
#include <doctest/doctest.h>
#include <sqlite3.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

// A full disk still deletes files.
enum class Fault { once, from_then_on, full, death };

// While it lives, new connections go through it, and it fails the change to the disk with a given number.
class FaultyDisk {
 public:
  FaultyDisk(Fault fault, int failing_change)
      : vfs_(*sqlite3_vfs_find(nullptr)),
        real_(sqlite3_vfs_find(nullptr)),
        fault_(fault),
        code_(fault == Fault::full ? SQLITE_FULL : SQLITE_IOERR_WRITE),
        changes_left_(failing_change) {
    current = this;
    vfs_.zName = "faulty";
    vfs_.xOpen = open;
    vfs_.xDelete = [](sqlite3_vfs*, const char* path, int sync) {
      if (current->fault_ != Fault::full && current->fails()) return current->code_;
      return current->real_->xDelete(current->real_, path, sync);
    };
    sqlite3_vfs_register(&vfs_, 1);
  }
  FaultyDisk(const FaultyDisk&) = delete;
  ~FaultyDisk() {
    sqlite3_vfs_register(real_, 1);
    sqlite3_vfs_unregister(&vfs_);
  }

  bool struck() const { return changes_left_ < 0; }

  std::function<bool()> has_room = [] { return false; };

 private:
  // Databases and journals have different methods.
  struct Methods : sqlite3_io_methods {
    const sqlite3_io_methods* real;
  };

  static const sqlite3_io_methods& real(sqlite3_file* file) {
    return *static_cast<const Methods*>(file->pMethods)->real;
  }

  static int open(sqlite3_vfs*, const char* path, sqlite3_file* file, int flags, int* granted) {
    const int code = current->real_->xOpen(current->real_, path, file, flags, granted);
    if (code != SQLITE_OK) return code;
    Methods& methods = current->methods_[(flags & SQLITE_OPEN_MAIN_DB) != 0 ? 0 : 1];
    methods = {*file->pMethods, file->pMethods};
    methods.xWrite = [](sqlite3_file* target, const void* bytes, int count, sqlite3_int64 offset) {
      // A failing write is torn.
      real(target).xWrite(target, bytes, count / 2, offset);
      return current->fails() ? current->code_ : real(target).xWrite(target, bytes, count, offset);
    };
    methods.xTruncate = [](sqlite3_file* target, sqlite3_int64 size) {
      return current->fails() ? current->code_ : real(target).xTruncate(target, size);
    };
    // The machine does not lose power here, so there is no need to wait for its disk.
    methods.xSync = [](sqlite3_file*, int) { return current->fails() ? current->code_ : SQLITE_OK; };
    file->pMethods = &methods;
    return SQLITE_OK;
  }

  bool fails() {
    if (has_room()) return false;
    --changes_left_;
    if (struck() && fault_ == Fault::death) raise(SIGKILL);
    return fault_ == Fault::once ? changes_left_ == -1 : struck();
  }

  static inline FaultyDisk* current = nullptr;
  sqlite3_vfs vfs_;
  sqlite3_vfs* real_;
  std::array<Methods, 2> methods_{};
  Fault fault_;
  int code_;
  int changes_left_;
};

// Runs `act` on a cache of `older` plans once for each change that it makes to the disk, failing that
// change. `act` says whether it succeeded; `judge` gets that, and a new store on a healthy disk.
void fail_everywhere(int older, const std::function<bool(Store&)>& act,
                     const std::function<void(Store&, bool acknowledged)>& judge) {
  ScratchCache original;
  original.fill(older);
  const std::string start = file_bytes(original.database);
  for (const Fault fault : {Fault::once, Fault::from_then_on, Fault::full, Fault::death}) {
    int change = 0;
    for (bool struck = true; struck; ++change) {
      INFO("fault ", static_cast<int>(fault), " at change ", change);
      ScratchCache cache;
      cache.run_sql("");
      set_file_bytes(cache.database, start);
      bool acknowledged = false;
      const auto run = [&] {
        const FaultyDisk disk(fault, change);
        Store store = cache.open();
        acknowledged = act(store);
        struck = disk.struck();
      };
      if (fault == Fault::death) {
        acknowledged = Child(run).succeeds();
        struck = !acknowledged;
      } else {
        run();
      }
      CHECK((acknowledged || struck));
      CHECK(cache.warnings.size() <= 1);

      cache.warnings.clear();
      Store store = cache.open();
      judge(store, acknowledged);
      CHECK(cache.warnings.empty());
      CHECK(cache.ask_sql("SELECT integrity_check = 'ok' FROM pragma_integrity_check") == 1);
      REQUIRE(change < 1000);
    }
    CHECK(change > 10);
  }
}

TEST_CASE("a write that fails at any point stores all of a plan or none, and leaves older ones whole") {
  const PlanRecord added = sample_plan(7);
  for (const int older : {0, 2}) {
    fail_everywhere(
        older, [&](Store& store) { return !store.put_plan(added); },
        [&](Store& store, bool acknowledged) {
          for (int number = 0; number < older; ++number) {
            CHECK(store.find_plan(numbered_key(number)) == sample_plan(number));
          }
          const std::optional<PlanRecord> found = store.find_plan(added.key);
          CHECK((found ? *found == added : !acknowledged));
          CHECK(store.find_kernel(added.kernels[1].key).has_value() == found.has_value());
        });
  }
}

TEST_CASE("a removal that fails at any point leaves the other plans whole") {
  fail_everywhere(
      2,
      [](Store& store) {
        try {
          return store.remove({.keys = {numbered_key(0)}}) == 1;
        } catch (const Error& error) {
          CHECK(error.code() == ErrorCode::storage);
          return false;
        }
      },
      [](Store& store, bool acknowledged) {
        CHECK(store.find_plan(numbered_key(1)) == sample_plan(1));
        const std::optional<PlanRecord> found = store.find_plan(numbered_key(0));
        CHECK((!found || (*found == sample_plan(0) && !acknowledged)));
      });
}

TEST_CASE_FIXTURE(ScratchCache,
                  "a full disk serves hits, and gives one warning for all that it cannot store") {
  fill(1);
  run_sql("UPDATE plans SET last_used = 0");
  const FaultyDisk disk(Fault::full, 0);
  Store store = open();
  for (int number = 1; number < 4; ++number) {
    CHECK(store.find_plan(numbered_key(0)) == sample_plan(0));
    CHECK(store.put_plan(sample_plan(number)));
  }
  CHECK(warned_once("disk is full"));
}

TEST_CASE_FIXTURE(ScratchCache, "clearing frees space on a disk that has no room for a journal") {
  fill(20);
  open().change_pins({sample_pin()}, {});
  const std::size_t before = file_bytes(database).size();
  FaultyDisk disk(Fault::full, 0);
  disk.has_room = [&] { return file_bytes(database).size() < before; };
  CHECK(open({.temporary = root}).remove({.all = true}) == 20);
  CHECK(open().pins() == std::vector{sample_pin()});
  CHECK(disk.struck());
  CHECK(file_bytes(database).size() < before / 2);
}

}  // namespace
}  // namespace kiln
