// Many processes and threads on one cache, some of them killed, stopped or forked.
#include <doctest/doctest.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <list>
#include <thread>

#include "cache/local/sqlite.h"
#include "test/cache/fixtures.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;

// Asks for four plans as a job does, and adds the number of each that it must build to the file `compiles`.
void run_job(Store& store, const std::string& compiles) {
  for (int number = 0; number < 4; ++number) {
    if (store.find_plan(numbered_key(number))) continue;
    const CompileLock lock = store.lock(numbered_key(number));
    if (store.find_plan(numbered_key(number))) continue;
    std::ofstream(compiles, std::ios::app) << number;
    std::this_thread::sleep_for(10ms);
    store.put_plan(sample_plan(number));
  }
}

void run_in_eight_processes(const std::function<void()>& body) {
  std::list<Child> children;
  for (int index = 0; index < 8; ++index) {
    children.emplace_back([&] {
      raise(SIGSTOP);
      body();
    });
  }
  for (const Child& child : children) child.wait_until_stopped();
  for (const Child& child : children) child.resume();
  for (Child& child : children) CHECK(child.succeeds());
}

TEST_CASE("a check that fails in a child process is seen") {
  const std::function<void()> failures[] = {[] { CHECK(getpid() == 0); }, [] { CHECK_THROWS(getpid()); },
                                            [] { check_rejects(ErrorCode::storage, "", getpid); }};
  for (const auto& failure : failures) {
    CHECK_FALSE(Child([&] {
                  close(STDERR_FILENO);
                  failure();
                }).succeeds());
  }
}

TEST_CASE("eight processes on an empty or a damaged cache build each plan once") {
  for (int round = 0; round < 10; ++round) {
    const bool damaged = round % 2 == 1;
    ScratchCache cache;
    if (damaged) {
      cache.run_sql("");
      set_file_bytes(cache.database, "This is not a database.");
    }
    run_in_eight_processes([&] {
      Store store = cache.open();
      run_job(store, cache.root + "/compiles");
      CHECK((cache.warnings.empty() || (damaged && cache.warned_once("moved to"))));
    });
    CHECK(file_bytes(cache.root + "/compiles") == "0123");
    CHECK(cache.files().size() == (damaged ? 3 : 2));
  }
}

TEST_CASE_FIXTURE(ScratchCache, "threads that share a store build each plan once") {
  Store store = open();
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) thread = std::jthread([&] { run_job(store, root + "/compiles"); });
  threads.clear();
  CHECK(file_bytes(root + "/compiles") == "0123");
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(ScratchCache, "writers, readers and clearers never see each other's half-done work") {
  run_in_eight_processes([&] {
    Store store = open();
    for (int round = 0; round < 12; ++round) {
      const PlanRecord plan = sample_plan((getpid() + round) % 5);
      CHECK_FALSE(store.put_plan(plan));
      CHECK(store.find_plan(plan.key).value_or(plan) == plan);
      CHECK(all_plans(store).size() <= 5);
      if (round % 4 == 0) store.remove({.keys = {plan.key}, .all = round == 8});
    }
    CHECK(warnings.empty());
  });
}

TEST_CASE_FIXTURE(ScratchCache,
                  "a stopped compiler is waited for until the deadline, and a killed one not at all") {
  Child holder([&] {
    const CompileLock lock = open().lock(numbered_key(0));
    raise(SIGSTOP);
  });
  holder.wait_until_stopped();
  CHECK_FALSE(open({.compile_timeout = 20ms}).lock(numbered_key(0)).held());
  CHECK(open({.compile_timeout = 0ms}).lock(numbered_key(1)).held());
  holder.kill();
  CHECK(open({.compile_timeout = 0ms}).lock(numbered_key(0)).held());
}

TEST_CASE_FIXTURE(ScratchCache, "a lock moves with its owner, and a forked child does not prolong it") {
  Store store = open({.compile_timeout = 0ms});
  CompileLock lock;
  lock = store.lock(numbered_key(0));
  CHECK_FALSE(store.lock(numbered_key(0)).held());
  const Child bystander([] { pause(); });
  lock = {};
  CHECK(store.lock(numbered_key(0)).held());
}

TEST_CASE_FIXTURE(ScratchCache, "a process stopped inside a transaction fails no job") {
  fill(1);
  Child writer([&] {
    sql::Connection connection(database, false);
    connection.run_script("BEGIN EXCLUSIVE; DELETE FROM plans");
    raise(SIGSTOP);
  });
  writer.wait_until_stopped();
  Store store = open({.busy_timeout = 10ms});
  CHECK_FALSE(store.find_plan(numbered_key(0)));
  CHECK(store.put_plan(sample_plan(1)));
  CHECK(warned_once("keeps it locked"));

  writer.kill();
  CHECK(store.find_plan(numbered_key(0)) == sample_plan(0));
  CHECK_FALSE(store.put_plan(sample_plan(1)));
}

TEST_CASE_FIXTURE(ScratchCache, "a child can use a store that another thread was using when it was forked") {
  fill(1);
  Store store = open();
  {
    const std::jthread busy([&](const std::stop_token& stop) {
      for (int round = 0; !stop.stop_requested(); ++round) {
        const auto start = std::chrono::steady_clock::now();
        store.put_timing(sample_timing(sample_plan(0), "1", round));
        // SQLite's locks are not fair. On a slow disk, a shorter pause would starve the child.
        std::this_thread::sleep_for(std::chrono::steady_clock::now() - start);
      }
    });
    for (int number = 1; number <= 10; ++number) {
      CHECK(Child([&] {
              CHECK(store.find_plan(numbered_key(number - 1)));
              CHECK_FALSE(store.put_plan(sample_plan(number)));
            }).succeeds());
    }
  }
  CHECK(all_plans(store).size() == 11);
  CHECK(warnings.empty());
}

}  // namespace
}  // namespace kiln
