// Commands and settings that must not cost a user a bundle, a pin or a plan.
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>

#include "test/cache/fixtures.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

// A cache with each kind of entry, and a bundle of it.
struct Exported : ScratchCache {
  Exported() {
    Store store = open();
    fill_with_each_kind(store);
    store.export_bundle(bundle);
    good_bytes = file_bytes(bundle);
  }

  void check_export_fails(Store&& store, std::string_view reason) const {
    check_rejects(ErrorCode::storage, reason, [&] { store.export_bundle(bundle); });
    CHECK(file_bytes(bundle) == good_bytes);
    CHECK(std::distance(fs::directory_iterator(root), {}) == 2);
  }

  const std::string bundle = root + "/good.kiln";
  std::string good_bytes;
};

TEST_CASE_FIXTURE(Exported, "an export of nothing, or of a part, leaves the bundle as it was") {
  check_export_fails(ScratchCache().open(), "holds nothing");
  check_export_fails(open({.layers = {{root + "/absent.kiln"}}}), "absent.kiln");
  run_sql("UPDATE timings SET time_us = 1");
  check_export_fails(open(), "is damaged");
  fs::resize_file(database, fs::file_size(database) / 2);
  check_export_fails(open(), "kiln.db");
}

TEST_CASE_FIXTURE(Exported, "a replaced bundle keeps its mode, and a link its target") {
  fs::permissions(bundle, fs::perms(0640));
  const std::string link = root + "/link.kiln";
  fs::create_symlink("good.kiln", link);
  fill(3);
  CHECK(open().export_bundle(link).plans == 3);
  CHECK(fs::is_symlink(link));
  CHECK(Bundle(bundle).count_entries().plans == 3);
  CHECK(fs::status(bundle).permissions() == fs::perms(0640));
}

TEST_CASE("only file systems that are known to be local hold a database") {
  for (const std::uint32_t local : {0xef53U, 0x58465342U, 0x01021994U, 0x794c7630U})
    CHECK(is_local_file_system(local));
  // NFS, SMB 2, CIFS, Lustre, GPFS, Ceph, FUSE, and one of the future.
  for (const std::uint32_t other :
       {0x6969U, 0xfe534d42U, 0xff534d42U, 0x0bd00bd0U, 0x47504653U, 0x00c36400U, 0x65735546U, 1U})
    CHECK_FALSE(is_local_file_system(other));
}

TEST_CASE_FIXTURE(Exported, "a folder that becomes shared keeps its plans, timings and pins") {
  const StoreOptions shared{.shared = true, .temporary = root};
  Store store = open(shared);
  check_has_each_kind(store);
  CHECK(store.remove({.keys = {numbered_key(1)}}) == 1);
  CHECK_FALSE(store.find_plan(numbered_key(1)));

  Store later = open(shared);
  CHECK(later.pins() == std::vector{sample_pin()});
  CHECK(all_plans(later).at(0).time_us == 2.5);
  CHECK(later.change_pins({}, {sample_pin().key()}) == 1);
  CHECK(open(shared).pins().empty());
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(Exported, "the whole rows of a database that is cut short are kept") {
  constexpr int plans = 40, page = 4096;
  fill(plans);
  fs::resize_file(database, fs::file_size(database) - page);
  const std::string cut = file_bytes(database);
  CHECK_FALSE(open().verify().damage.empty());
  CHECK(file_bytes(database) == cut);

  Store store = open();
  CHECK(store.pins() == std::vector{sample_pin()});
  CHECK(warned_once("pins: 1, timings: 1"));
  const Verification found = store.verify();
  CHECK(found.damage.empty());
  CHECK(found.whole.plans >= plans - 2);
}

TEST_CASE_FIXTURE(ScratchCache, "an import that passes the cap fails, and names it") {
  fill(200);
  const std::string bundle = root + "/large.kiln";
  open().export_bundle(bundle);
  check_rejects(ErrorCode::storage, "cap is 1 MiB; raise KILN_CACHE_MAX_SIZE",
                [&] { ScratchCache().open({.max_bytes = 1 << 20}).import_bundle(bundle); });
}

TEST_CASE_FIXTURE(Exported, "there may be more layers than descriptors") {
  const std::string layers = root + "/layers";
  fs::create_directory(layers);
  for (int i = 0; i < 70; ++i)
    set_file_bytes(layers + "/" + std::to_string(i) + ".kiln", pack({StoredPlan{sample_plan(i, 100), 0}}));
  CHECK(Child([&] {
          const rlimit few{64, 64};
          REQUIRE(setrlimit(RLIMIT_NOFILE, &few) == 0);
          Store store = open({.layers = {{layers}}});
          for (int i = 0; i < 70; ++i) REQUIRE(store.find_plan(numbered_key(i)));
          REQUIRE(warnings.empty());
        }).succeeds());
}

TEST_CASE_FIXTURE(ScratchCache, "the group of a setgid folder can write all that Kiln makes in it") {
  REQUIRE(chmod(root.c_str(), 02770) == 0);
  fill(1);
  CHECK(open().lock(Key{}).held());
  for (const std::string& path : {folder, database, folder + "/kiln.lock"})
    CHECK((fs::status(path).permissions() & fs::perms::group_write) != fs::perms::none);
}

}  // namespace
}  // namespace kiln
