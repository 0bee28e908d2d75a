// Bundles: exporting, importing, verifying, and their use as layers.
#include "cache/format/bundle.h"

#include <doctest/doctest.h>

#include <filesystem>

#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

using Paths = std::vector<std::string>;

const std::string format_1 = KILN_SOURCE_DIR "/test/cache/format_1";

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

}  // namespace
}  // namespace kiln
