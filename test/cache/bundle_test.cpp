// Bundles and layers, verifying, the size cap, and folders that several hosts share.
#include "cache/format/bundle.h"

#include <doctest/doctest.h>
#include <utime.h>

#include <filesystem>

#include "cache/settings.h"
#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;
using Paths = std::vector<std::string>;

const std::string format_1 = KILN_SOURCE_DIR "/test/cache/format_1";

Pin sample_pin() { return {R"({"ops": []})", "h100", "m=65..128", "gemm[stages=4]", 1}; }

// What the files in format_1 hold.
void fill_with_each_kind(Store& store) {
  for (int number = 0; number < 2; ++number) REQUIRE_FALSE(store.put_plan(sample_plan(number, 100)));
  REQUIRE_FALSE(store.put_timing(sample_timing(sample_plan(0, 100), "128", 2.5)));
  store.change_pins({sample_pin()}, {});
}

void check_has_each_kind(Store& store) {
  CHECK(store.find_plan(numbered_key(1)) == sample_plan(1, 100));
  CHECK(all_plans(store).size() == 2);
  CHECK(store.summary(store.resolve(numbered_key(0).hex().substr(0, 6))).value().time_us == 2.5);
  CHECK(store.pins() == std::vector{sample_pin()});
  const Verification found = store.verify();
  CHECK(found.whole == Tally{2, 1, 1});
  CHECK(found.damage.empty());
}

TEST_CASE_FIXTURE(ScratchCache, "a bundle carries plans, timings and pins, as a layer or by import") {
  const std::string bundle = root + "/a %b?.kiln";
  Store origin(root + "/origin", {});
  fill_with_each_kind(origin);
  CHECK(origin.export_bundle(bundle) == Tally{2, 1, 1});
  const std::string sealed = file_bytes(bundle);

  Store layered = open({.layers = Paths{root}});
  check_has_each_kind(layered);
  CHECK(layered.remove({.all = true}) == 0);
  CHECK_FALSE(std::filesystem::exists(folder));
  CHECK(layered.export_bundle(root + "/again") == Tally{2, 1, 1});

  Store store = open();
  CHECK(store.import_bundle(bundle) == Tally{2, 1, 1});
  check_has_each_kind(store);
  REQUIRE_FALSE(store.put_timing(sample_timing(sample_plan(0, 100), "128", 9)));
  store.import_bundle(bundle);
  CHECK(store.summary(numbered_key(0)).value().time_us == 9);
  CHECK(file_bytes(bundle) == sealed);
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(ScratchCache, "a list over layers has each plan once, in order") {
  std::vector<Entry> many;
  for (int number = 2; number < 300; ++number) many.emplace_back(StoredPlan{sample_plan(number, 1), 0});
  set_file_bytes(root + "/many.kiln", pack(many));
  fill(5);
  Store store = open({.layers = Paths{root + "/many.kiln"}});
  const std::vector<PlanSummary> plans = all_plans(store);
  REQUIRE(plans.size() == 300);
  for (int index = 1; index < 300; ++index) CHECK(plans[index - 1].key < plans[index].key);
}

TEST_CASE_FIXTURE(ScratchCache,
                  "a damaged bundle is refused whole, and as a layer is a miss and one warning") {
  const PlanRecord plan = sample_plan(0);
  std::string bytes = pack({StoredPlan{sample_plan(1), 0}, StoredPlan{plan, 0}});
  SUBCASE("cut short") { bytes.resize(bytes.size() / 2); }
  SUBCASE("flipped") { bytes.at(bytes.find("graph 0")) ^= 1; }
  SUBCASE("empty") { bytes.clear(); }
  SUBCASE("text") { bytes = "{}"; }
  const std::string bundle = root + "/bad.kiln";
  set_file_bytes(bundle, bytes);
  Store store = open({.layers = Paths{bundle}});
  CHECK_FALSE(store.find_plan(plan.key));
  CHECK_FALSE(store.find_plan(plan.key));
  CHECK(warned_once("bad.kiln"));
  CHECK(store.verify().damage.size() == 1);
  CHECK_THROWS_AS(store.import_bundle(bundle), Error);
  CHECK_FALSE(std::filesystem::exists(folder));
}

TEST_CASE_FIXTURE(ScratchCache, "export replaces no file but a bundle, and verify changes nothing") {
  fill(2);
  Store store = open();
  CHECK_THROWS_AS(store.export_bundle(database), Error);
  CHECK(store.export_bundle(root + "/out") == store.export_bundle(root + "/out"));
  run_sql("UPDATE plans SET gpu = 'x' WHERE name = 'graph 1'");
  CHECK(store.verify().whole.plans == 1);
  CHECK(mentions(store.verify().damage.at(0), numbered_key(1).hex()));
  set_file_bytes(database, "not a database, though long enough to be taken for one");
  CHECK(store.verify().damage.size() == 1);
  CHECK(files() == Paths{"kiln.db"});
}

TEST_CASE_FIXTURE(ScratchCache, "a cache and a bundle of format 1 open, also in a later Kiln") {
  std::filesystem::create_directory(folder);
  set_file_bytes(database, file_bytes(format_1 + "/kiln.db"));
  Store cache = open();
  check_has_each_kind(cache);
  Store layered(root + "/none", {}, {.layers = Paths{format_1 + "/bundle.kiln"}});
  check_has_each_kind(layered);

  std::vector<const char*> scripts(store_migrations().begin(), store_migrations().end());
  scripts.push_back("ALTER TABLE plans ADD COLUMN weight DEFAULT 21");
  Bundle(format_1 + "/bundle.kiln", {}, scripts).read([](sql::Connection& connection) {
    CHECK(connection.integer("SELECT sum(weight) FROM plans") == 42);
  });
}

TEST_CASE_FIXTURE(ScratchCache, "a plan shows only the timings of its own bucket") {
  PlanRecord plan = sample_plan(0);
  plan.bounds = "65..128,0..";
  Store store = open();
  REQUIRE_FALSE(store.put_plan(plan));
  REQUIRE_FALSE(store.put_timing(sample_timing(plan, "65,7", 1)));
  for (const char* sizes : {"64,7", "129,7"}) REQUIRE_FALSE(store.put_timing(sample_timing(plan, sizes, 2)));
  CHECK(store.summary(plan.key).value().time_us == 1);
}

TEST_CASE_FIXTURE(ScratchCache, "a 10 MB cap evicts the least recently used, and keeps pins") {
  constexpr std::int64_t cap = 10 << 20;
  Store store = open({.max_bytes = cap});
  PlanRecord pinned = sample_plan(-2);
  pinned.pin = sample_pin().key().hex();
  store.change_pins({sample_pin()}, {});
  REQUIRE_FALSE(store.put_plan(pinned));
  for (int number = 0; number < 60; ++number) {
    REQUIRE_FALSE(store.put_plan(sample_plan(number, 500'000)));
    CHECK(std::filesystem::file_size(database) <= cap);
    run_sql("UPDATE plans SET last_used = last_used - 7200");
    CHECK(store.find_plan(numbered_key(0)));
  }
  CHECK(std::filesystem::file_size(database) > cap * 3 / 4);
  CHECK(store.find_plan(pinned.key) == pinned);
  CHECK_FALSE(store.find_plan(numbered_key(30)));
  CHECK(store.find_plan(numbered_key(50)));
  CHECK(store.verify().damage.empty());
  CHECK(warnings.empty());
  store.remove({.all = true});
  CHECK(std::filesystem::file_size(database) < 70'000);
  CHECK(store.pins().size() == 1);
}

TEST_CASE("the cap is written with a unit") {
  CHECK(Child([] {
          for (const char* size : {"10M", "10 MB", "10mib", "10485760"}) {
            setenv("KILN_CACHE_MAX_SIZE", size, 1);
            CHECK(with_environment({}).max_bytes == 10 << 20);
          }
          for (const char* size : {"10", "-1G", "1.5G", "G", "99999999999T"}) {
            setenv("KILN_CACHE_MAX_SIZE", size, 1);
            try {
              with_environment({});
              CHECK(false);
            } catch (const Error& error) {
              CHECK(mentions(error.what(), "KILN_CACHE_MAX_SIZE"));
            }
          }
        }).succeeds());
}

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

TEST_CASE_FIXTURE(Cluster, "the cap holds in a shared folder too") {
  Store store = host("a", {.max_bytes = 1 << 20, .shared = true});
  for (int number = 0; number < 12; ++number) REQUIRE_FALSE(store.put_plan(sample_plan(number, 200'000)));
  CHECK(store.verify().whole.plans == 4);
  CHECK(std::filesystem::exists(file_of(11)));
  CHECK(warned_once("KILN_CACHE_MAX_SIZE"));
}

}  // namespace
}  // namespace kiln
