// The store on a healthy disk.
#include <doctest/doctest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>

#include "test/cache/fixtures.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;

TEST_CASE_FIXTURE(ScratchCache, "another store reads back a plan and its kernels") {
  PlanRecord plan = sample_plan(1);
  plan.name = std::string("'); DROP TABLE plans; --\n\xff") + '\0' + "end";
  plan.sizes = "";
  CHECK_FALSE(open().put_plan(plan));

  Store store = open();
  CHECK(store.find_plan(plan.key) == plan);
  CHECK(store.find_kernel(plan.kernels[1].key) == plan.kernels[1]);
  CHECK_FALSE(store.find_plan(numbered_key(2)));
  CHECK_FALSE(store.find_kernel(plan.key));
  CHECK(warnings.empty());

  struct stat status {};
  REQUIRE(stat(folder.c_str(), &status) == 0);
  CHECK((status.st_mode & 0777) == 0700);
}

TEST_CASE_FIXTURE(ScratchCache, "a cache that does not exist is empty, and is not created by asking") {
  Store store = open();
  CHECK_FALSE(store.find_plan(numbered_key(0)));
  CHECK_FALSE(store.summary(numbered_key(0)));
  CHECK(all_plans(store).empty());
  CHECK(store.timings(numbered_key(0)).empty());
  CHECK(store.remove({.all = true}) == 0);
  CHECK(access(folder.c_str(), F_OK) != 0);
  CHECK(warnings.empty());

  fill(1);
  CHECK(store.find_plan(numbered_key(0)));
}

TEST_CASE_FIXTURE(ScratchCache, "a plan or a kernel replaces the one with its key") {
  fill(1);
  Store store = open();
  PlanRecord plan = sample_plan(0);
  plan.kernels.pop_back();
  plan.variant.steps.pop_back();
  plan.kernels[0].cubin = "rebuilt";
  CHECK_FALSE(store.put_plan(plan));
  CHECK(store.find_plan(plan.key) == plan);
}

TEST_CASE_FIXTURE(ScratchCache, "what could not be read back is not stored") {
  Store store = open();
  PlanRecord plan = sample_plan(0);
  CHECK(store.put_timing(sample_timing(plan, "1", std::nan(""))));
  plan.kernels.pop_back();
  CHECK(mentions(store.put_plan(plan).value_or(""), "names no kernel"));
  CHECK(all_plans(store).empty());
  CHECK(files() == std::vector<std::string>{"kiln.db"});
}

TEST_CASE_FIXTURE(ScratchCache, "a summary has each step's kernel, and the latest timing of its candidate") {
  fill(1);
  Store store = open();
  const PlanRecord plan = sample_plan(0);
  CHECK_FALSE(store.summary(plan.key).value().time_us);

  std::vector<Timing> timings{sample_timing(plan, "96", 3.5), sample_timing(plan, "128", 4),
                              sample_timing(plan, "128", 1), sample_timing(plan, "128", 2)};
  timings[2].gpu = "h200";
  timings[3].candidate = numbered_key(9);
  CHECK_FALSE(store.put_timing(sample_timing(plan, "128", 99)));
  for (const Timing& timing : timings) CHECK_FALSE(store.put_timing(timing));
  CHECK(store.timings(plan.problem) == timings);

  const PlanSummary summary = store.summary(plan.key).value();
  CHECK(summary.time_us == 4);
  CHECK(join(std::vector{summary.build, summary.name, summary.plan, summary.sizes, summary.gpu}, "|") ==
        "build|graph 0|gemm[tile=128x256,stages=4]|m=65..128|h100");
  REQUIRE(summary.kernels.size() == 2);
  CHECK(summary.kernels[1].key == plan.kernels[1].key);
  CHECK(summary.kernels[0].bytes == 6000);
  CHECK(summary.kernels[0].registers == 168);
  CHECK(summary.kernels[0].spill_bytes == 8);
  CHECK(summary.kernels[0].shared_bytes == 200000);
}

TEST_CASE("a candidate is its kernels and launches, whatever it is called") {
  const PlanRecord plan = sample_plan(0);
  PlanRecord other = plan;
  other.key = numbered_key(1);
  other.variant.name = "renamed";
  other.variant.limits.clear();
  CHECK(candidate_key(other) == candidate_key(plan));
  other.variant.steps[0].shape.cluster = 1;
  CHECK(candidate_key(other) != candidate_key(plan));
  CHECK(candidate_key(sample_plan(1)) != candidate_key(plan));
}

TEST_CASE_FIXTURE(ScratchCache, "listing visits each plan once, and holds no lock meanwhile") {
  fill(300);
  Store store = open();
  Store writer = open({.busy_timeout = 0ms});
  std::vector<Key> seen;
  store.for_each_plan([&](const PlanSummary& plan) {
    if (!seen.empty()) CHECK(seen.back() < plan.key);
    seen.push_back(plan.key);
    if (seen.size() % 100 == 1) CHECK_FALSE(writer.put_plan(store.find_plan(plan.key).value()));
  });
  CHECK(seen.size() == 300);
}

TEST_CASE_FIXTURE(ScratchCache, "a prefix must name exactly one plan") {
  Store store = open();
  PlanRecord plan = sample_plan(0);
  for (const std::uint64_t high : {0xab10000000000000, 0xabffffffffffffff}) {
    plan.key = {high, 7};
    REQUIRE_FALSE(store.put_plan(plan));
  }
  CHECK(store.resolve("abf") == plan.key);
  CHECK(store.resolve("ABF") == plan.key);
  CHECK(store.resolve(plan.key.hex()) == plan.key);

  const auto refuses = [&](const std::string& prefix, std::string_view words) {
    check_rejects(ErrorCode::invalid_argument, words, [&] { store.resolve(prefix); });
  };
  refuses("ab", "several plans");
  refuses("ac", "no cached plan");
  for (const std::string& prefix : {std::string(), std::string("%"), plan.key.hex() + "0"})
    refuses(prefix, "is not a plan's key");
}

TEST_CASE_FIXTURE(ScratchCache, "removing a plan takes only the kernels that no other uses") {
  fill(3);
  Store store = open();
  PlanRecord stale = sample_plan(3);
  stale.build = "older";
  REQUIRE_FALSE(store.put_plan(stale));
  run_sql("UPDATE plans SET last_used = last_used - 40 * 86400 WHERE name = 'graph 2'");

  CHECK(store.remove({}) == 0);
  CHECK(store.remove({.unused_for = 41 * 24h}) == 0);
  CHECK(store.remove({.unused_for = std::chrono::seconds::max()}) == 0);
  CHECK(store.remove({.unused_for = 30 * 24h}) == 1);
  CHECK(store.remove({.keys = {numbered_key(1), stale.key, numbered_key(8)}, .unless_build = "build"}) == 2);
  CHECK(store.find_plan(numbered_key(0)) == sample_plan(0));
  CHECK(ask_sql("SELECT count(*) FROM kernels") == 2);
  CHECK(store.remove({.unless_build = "newer"}) == 1);
  CHECK(ask_sql("SELECT count(*) FROM kernels") == 0);
}

TEST_CASE_FIXTURE(ScratchCache, "clearing gives the space back") {
  Store store = open();
  for (int number = 0; number < 4; ++number) REQUIRE_FALSE(store.put_plan(sample_plan(number, 250'000)));
  REQUIRE_FALSE(store.put_timing(sample_timing(sample_plan(0), "1", 1)));
  CHECK(file_bytes(database).size() > 1'000'000);
  CHECK(store.remove({.keys = {numbered_key(0), numbered_key(1)}}) == 2);
  CHECK(file_bytes(database).size() < 600'000);
  CHECK(store.timings(sample_plan(0).problem).size() == 1);
  CHECK(store.remove({.all = true}) == 2);
  CHECK(file_bytes(database).size() < 70'000);
  CHECK(store.timings(sample_plan(0).problem).empty());
}

TEST_CASE_FIXTURE(ScratchCache, "a hit writes only if the plan has not been used for an hour") {
  fill(1);
  Store store = open();
  run_sql("UPDATE plans SET last_used = last_used - 1800");
  const std::string before = file_bytes(database);
  CHECK(store.find_plan(numbered_key(0)));
  CHECK(file_bytes(database) == before);

  run_sql("UPDATE plans SET last_used = last_used - 1800");
  CHECK(store.find_plan(numbered_key(0)));
  CHECK(store.remove({.unused_for = 30min}) == 0);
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

TEST_CASE("sizes and switches are read as people write them") {
  CHECK(Child([] {
          for (const auto& [text, mib] : {std::pair("10M", 10LL),
                                          {"10 MB", 10},
                                          {"10mib", 10},
                                          {"10485760", 10},
                                          {"10Gi", 10240},
                                          {"1.5G", 1536}}) {
            setenv("KILN_CACHE_MAX_SIZE", text, 1);
            CHECK(with_environment({}).max_bytes == mib << 20);
          }
          for (const auto& [text, shared] :
               {std::pair("true", true), {"1", true}, {"Yes", true}, {"false", false}}) {
            setenv("KILN_CACHE_SHARED", text, 1);
            CHECK(with_environment({}).shared == shared);
          }
          for (const char* size : {"10", "-1G", "1.5.1G", "nan", "G", "99999999999T"}) {
            setenv("KILN_CACHE_MAX_SIZE", size, 1);
            check_rejects(ErrorCode::invalid_argument, "KILN_CACHE_MAX_SIZE", [] { with_environment({}); });
          }
        }).succeeds());
}

}  // namespace
}  // namespace kiln
