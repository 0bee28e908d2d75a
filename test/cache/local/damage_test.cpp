// The store on damaged rows and damaged files.
#include <doctest/doctest.h>

#include <random>

#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

// As a job meets damage: it misses, looks for each kernel, and stores the plan again.
void check_recovery(ScratchCache& cache) {
  const PlanRecord plan = sample_plan(0);
  Store store = cache.open();
  CHECK_FALSE(store.find_plan(plan.key));
  for (const Kernel& kernel : plan.kernels) CHECK(store.find_kernel(kernel.key).value_or(kernel) == kernel);
  CHECK_FALSE(store.put_plan(plan));
  CHECK(cache.open().find_plan(plan.key) == plan);
  CHECK(cache.warned_once("is damaged"));
}

TEST_CASE("damage to any stored field is a miss and one warning, until the plan is stored again") {
  std::vector<std::string> damages{"UPDATE kernels SET cubin = x''",
                                   "UPDATE kernels SET cubin = NULL",
                                   "UPDATE kernels SET cubin = substr(cubin, 1, 3000)",
                                   "UPDATE kernels SET cubin = zeroblob(6000)",
                                   "UPDATE plans SET variant = replace(variant, '384', '256')",
                                   "UPDATE plan_kernels SET position = -position",
                                   "DELETE FROM plan_kernels WHERE position = 1",
                                   "DELETE FROM kernels"};
  for (const char* column :
       {"checksum", "problem", "candidate", "build", "name", "sizes", "gpu", "bounds", "pin", "graph"}) {
    damages.push_back(fmt::format("UPDATE plans SET {0} = {0} || 1", column));
  }
  for (const char* column :
       {"checksum", "entry", "compiler", "registers", "spill_bytes", "digest", "source"}) {
    damages.push_back(fmt::format("UPDATE kernels SET {0} = {0} || 1", column));
  }
  for (const std::string& damage : damages) {
    CAPTURE(damage);
    ScratchCache cache;
    cache.fill(1);
    cache.run_sql(damage);
    check_recovery(cache);
    CHECK(cache.files() == std::vector<std::string>{"kiln.db"});
  }
}

TEST_CASE_FIXTURE(ScratchCache, "a whole row under another's key is not served") {
  fill(2);
  run_sql(
      fmt::format("UPDATE OR REPLACE plans SET key = '{0}' WHERE key = '{1}';"
                  "UPDATE OR REPLACE plan_kernels SET plan = '{0}' WHERE plan = '{1}';"
                  "UPDATE OR REPLACE kernels SET key = '{2}' WHERE key = '{3}'",
                  numbered_key(0).hex(), numbered_key(1).hex(), sample_plan(0).kernels[1].key.hex(),
                  sample_plan(1).kernels[1].key.hex()));
  check_recovery(*this);
}

TEST_CASE_FIXTURE(ScratchCache, "damaged plans and timings are left out of lists, and can be cleared") {
  fill(3);
  Store store = open();
  const PlanRecord plan = sample_plan(0);
  REQUIRE_FALSE(store.put_timing(sample_timing(plan, "1", 2.5)));
  REQUIRE_FALSE(store.put_timing(sample_timing(plan, "2", 3.5)));
  run_sql(
      "UPDATE plans SET gpu = 'h200' WHERE name = 'graph 1'; UPDATE plans SET key = 'x' WHERE name = 'graph "
      "2';"
      "UPDATE timings SET time_us = 0.5 WHERE sizes = '2'");

  const std::vector<PlanSummary> plans = all_plans(store);
  REQUIRE(plans.size() == 1);
  CHECK(plans[0].time_us == 2.5);
  CHECK(store.timings(plan.problem) == std::vector{sample_timing(plan, "1", 2.5)});
  CHECK_FALSE(store.summary(numbered_key(1)));
  CHECK(warned_once("is damaged"));
  CHECK(store.remove({.all = true}) == 3);
}

TEST_CASE("a damaged file is set aside by whichever call meets it") {
  ScratchCache healthy;
  healthy.fill(1);
  const std::string whole = file_bytes(healthy.database);
  const std::vector<std::string> files{whole.substr(0, whole.size() / 2), whole.substr(0, 100),
                                       "This is not a database.",
                                       whole.substr(0, 4096) + std::string(whole.size() - 4096, '\x55'),
                                       std::string(whole).replace(whole.find("variant TEXT"), 7, "garbled")};
  const std::vector<std::function<void(ScratchCache&)>> calls{
      check_recovery, [](ScratchCache& cache) { cache.fill(1); },
      [](ScratchCache& cache) {
        Store store = cache.open();
        CHECK(all_plans(store).empty());
      },
      [](ScratchCache& cache) { CHECK(cache.open().remove({.all = true}) == 0); }};
  for (std::size_t file = 0; file < files.size(); ++file) {
    for (std::size_t call = 0; call < calls.size(); ++call) {
      // Clearing has no use for the column that the last file lacks.
      if (file + 1 == files.size() && call + 1 == calls.size()) continue;
      CAPTURE(file);
      CAPTURE(call);
      ScratchCache cache;
      cache.run_sql("");
      set_file_bytes(cache.database, files[file]);
      calls[call](cache);
      cache.fill(1);

      const std::vector<std::string> names = cache.files();
      REQUIRE(names.size() == 3);
      CHECK(file_bytes(cache.folder + "/" + names[1]) == files[file]);
      CHECK(cache.warned_once("moved to " + cache.folder + "/" + names[1]));
    }
  }
}

TEST_CASE_FIXTURE(ScratchCache, "an emptied file is an empty cache") {
  fill(1);
  Store store = open();
  CHECK(store.find_plan(numbered_key(0)));
  set_file_bytes(database, "");
  CHECK_FALSE(store.find_plan(numbered_key(0)));
  CHECK_FALSE(store.put_plan(sample_plan(0)));
  CHECK(open().find_plan(numbered_key(0)) == sample_plan(0));
}

TEST_CASE_FIXTURE(ScratchCache, "no flipped bit makes the store serve what it was not given") {
  const PlanRecord plan = sample_plan(0, 100);
  REQUIRE_FALSE(open().put_plan(plan));
  const std::string whole = file_bytes(database);
  std::mt19937 random(1);
  int misses = 0;
  for (int round = 0; round < 600; ++round) {
    std::string bytes = whole;
    // Half of the flips go to the first page, which has the header and the schema.
    std::size_t place = 0;
    do {
      place = random() % (round % 2 == 0 ? bytes.size() : 4096);
    } while (bytes[place] == 0 && place > 100);
    bytes[place] = static_cast<char>(bytes[place] ^ (1 << random() % 8));
    set_file_bytes(database, bytes);
    CAPTURE(place);
    const std::optional<PlanRecord> found = open().find_plan(plan.key);
    misses += found ? 0 : 1;
    CHECK(found.value_or(plan) == plan);
  }
  CHECK(misses > 300);
}

}  // namespace
}  // namespace kiln
