// Cache folders that several hosts share.
#include <doctest/doctest.h>
#include <utime.h>

#include <filesystem>

#include "test/cache/fixtures.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;
using Paths = std::vector<std::string>;

struct Cluster : ScratchCache {
  // A host is told apart by its temporary folder.
  Store host(const std::string& name, StoreOptions options = {.shared = true}) {
    options.temporary = root + "/" + name;
    std::filesystem::create_directory(*options.temporary);
    return open(options);
  }
  std::string file_of(int number) const {
    return folder + "/bundles/plans/" + numbered_key(number).hex() + ".kiln";
  }
};

TEST_CASE_FIXTURE(Cluster, "one host serves all that share a folder, which holds no database") {
  Store first = host("a");
  fill_with_each_kind(first);
  Store second = host("b", {});
  check_has_each_kind(second);
  CHECK(files() == Paths{"bundles"});
  CHECK(second.change_pins({}, {sample_pin().key()}) == 1);
  CHECK(first.pins().empty());

  CHECK(host("c").remove({.keys = {numbered_key(0)}}) == 1);
  CHECK_FALSE(host("d").find_plan(numbered_key(0)));
  CHECK_FALSE(first.share(sample_plan(0, 100)));
  CHECK(host("d").find_plan(numbered_key(0)));

  const utimbuf long_ago{1, 1};
  utime(file_of(1).c_str(), &long_ago);
  CHECK(host("e").remove({.unused_for = 24h}) == 1);
  CHECK(host("f").remove({.all = true}) == 1);
  CHECK(host("g").verify().whole == Tally{});
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(Cluster, "a damaged shared plan is a miss until it is stored again") {
  REQUIRE_FALSE(host("a").put_plan(sample_plan(0)));
  set_file_bytes(file_of(0), file_bytes(file_of(0)).substr(0, 5000));
  Store second = host("b");
  CHECK_FALSE(second.find_plan(numbered_key(0)));
  CHECK(warned_once("is damaged"));
  REQUIRE_FALSE(second.put_plan(sample_plan(0)));
  CHECK(host("c").find_plan(numbered_key(0)) == sample_plan(0));
}

TEST_CASE_FIXTURE(Cluster, "an export that lacks any shared entry replaces no bundle, but makes a new one") {
  const std::string bundle = root + "/good.kiln";
  Store first = host("a");
  fill_with_each_kind(first);
  first.export_bundle(bundle);
  CHECK(host("b").export_bundle(bundle) == Tally{2, 1, 1});
  const std::string good = file_bytes(bundle);

  StoreOptions options{.shared = true};
  const auto damage = [&](const std::string& kind) {
    const std::filesystem::path file = *std::filesystem::directory_iterator(folder + "/bundles/" + kind);
    std::filesystem::resize_file(file, 5000);
  };
  SUBCASE("a damaged plan") { damage("plans"); }
  SUBCASE("a damaged timing") { damage("timings"); }
  SUBCASE("a damaged pin") { damage("pins"); }
  SUBCASE("a plan that this host's cap evicts") {
    for (int number = 2; number < 12; ++number) REQUIRE_FALSE(first.put_plan(sample_plan(number, 200'000)));
    options.max_bytes = 1 << 20;
  }
  Store last = host("c", options);
  check_rejects(ErrorCode::storage, "was not written", [&] { last.export_bundle(bundle); });
  CHECK(file_bytes(bundle) == good);
  CHECK(last.export_bundle(root + "/new.kiln").plans > 0);
}

TEST_CASE_FIXTURE(Cluster, "the cap holds in a shared folder too") {
  Store store = host("a", {.max_bytes = 1 << 20, .shared = true});
  for (int number = 0; number < 12; ++number) REQUIRE_FALSE(store.put_plan(sample_plan(number, 200'000)));
  CHECK(store.verify().whole.plans == 4);
  CHECK(std::filesystem::exists(file_of(11)));
  CHECK(warned_once("KILN_CACHE_MAX_SIZE"));
}

}  // namespace
}  // namespace kiln
