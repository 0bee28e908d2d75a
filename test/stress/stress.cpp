// The cache under many processes and with many plans. It is too slow for every build: scripts/stress runs it.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <random>
#include <thread>

#include "cache/local/database.h"
#include "cache/local/tables.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;

constexpr int rounds = 200;
constexpr int processes = 32;
constexpr int plans = 4;

// In memory that all the processes share.
struct Board {
  std::array<std::atomic<int>, plans> compiles;
  std::array<std::atomic<bool>, plans> owed;  // acknowledged, and no clear can have taken it
  std::atomic<bool> cleared;
};

// What a session does for each plan, with a pause in place of the compiler.
void work(ScratchCache& cache, Board& board, int first, bool clears_all) {
  Store store = cache.open();
  for (int step = 0; step < plans; ++step) {
    const int number = (first + step) % plans;
    const PlanRecord plan = sample_plan(number);
    const bool is_safe = board.cleared || (!clears_all && number != 0);
    auto found = store.find_plan(plan.key);
    const CompileLock lock = found ? CompileLock() : store.lock(plan.key);
    if (!found) found = store.find_plan(plan.key);
    if (found) {
      CHECK(*found == plan);
    } else {
      ++board.compiles[number];
      std::this_thread::sleep_for(2ms);
      CHECK_FALSE(store.put_plan(plan));
    }
    if (is_safe) board.owed[number] = true;
  }
  CHECK(cache.warnings.empty());
}

void run_round(int round, bool is_hostile) {
  ScratchCache cache;
  void* memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Board& board = *new (memory) Board{};
  board.cleared = !is_hostile;
  const bool clears_all = round % 2 == 0;
  std::mt19937 random(round);
  std::list<Child> children;
  for (int index = 0; index < processes; ++index) {
    children.emplace_back([&] { work(cache, board, index, clears_all); });
    // The first ones are the writers, so the kills begin while the rest are starting.
    if (is_hostile && random() % 4 == 0) {
      std::this_thread::sleep_for(random() % 4 * 1ms);
      children.erase(std::next(children.begin(), random() % children.size()));
    }
    if (!is_hostile || index != round % processes) continue;
    children.emplace_back([&] {
      cache.open().remove({.keys = {numbered_key(0)}, .all = clears_all});
      board.cleared = true;
    });
  }
  for (Child& child : children) CHECK(child.succeeds());
  Store store = cache.open();
  for (int number = 0; number < plans; ++number) {
    if (board.owed[number]) CHECK(store.find_plan(numbered_key(number)) == sample_plan(number));
    if (!is_hostile) CHECK(board.compiles[number] == 1);
  }
  CHECK(store.verify().damage.empty());
  CHECK(cache.warnings.empty());
  munmap(memory, sizeof(Board));
}

TEST_CASE("32 processes, with kills and a clear") {
  for (int round = 0; round < rounds; ++round) run_round(round, true);
}

TEST_CASE("32 processes compile each kernel once") {
  for (int round = 0; round < rounds / 10; ++round) run_round(round, false);
}

std::int64_t median(std::vector<std::int64_t> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

struct Filled : ScratchCache {
  explicit Filled(int size) : count(size) {
    PlanRecord plan = sample_plan(0, 100);
    plan.variant.steps.erase(plan.variant.steps.begin());
    Database(Folder(folder, false), {}, 1s).transact(Access::create, [&](sql::Connection& connection) {
      for (int number = 0; number < count; ++number) {
        plan.key = plan.problem = plan.kernels[1].key = numbered_key(number);
        write_plan(connection, plan, since_1970());
      }
    });
  }

  // Each is done twice. The first may have to wait for the disk, which a small file never does.
  void time_look_up(int trial) {
    for (std::vector<std::int64_t>* times : {&first_us, &again_us}) {
      const auto start = std::chrono::steady_clock::now();
      Store store = open();
      CHECK((store.pins().empty() && store.find_plan(numbered_key(trial * 7919 % count))));
      times->push_back((std::chrono::steady_clock::now() - start) / 1us);
    }
  }

  std::uint64_t list_kilobytes() const {
    const pid_t child = fork();
    if (child == 0) {
      dup2(::open("/dev/null", O_WRONLY), STDOUT_FILENO);
      _exit(execl(KILN_PROGRAM, KILN_PROGRAM, "list", "--cache", folder.c_str(), nullptr));
    }
    int status = -1;
    rusage used{};
    REQUIRE(wait4(child, &status, 0, &used) == child);
    REQUIRE(status == 0);
    return used.ru_maxrss;
  }

  int count;
  std::vector<std::int64_t> first_us, again_us;
};

TEST_CASE("100,000 plans cost little more than 100") {
  Filled small(100), medium(10'000), large(100'000);
  for (int trial = 0; trial < 1001; ++trial) {
    small.time_look_up(trial);
    large.time_look_up(trial);
  }
  for (const Filled* cache : {&small, &large}) {
    fmt::print("open and look up among {} plans: {} us, and {} us with its pages in memory\n", cache->count,
               median(cache->first_us), median(cache->again_us));
  }
  std::fflush(stdout);
  CHECK(median(large.again_us) <= 2 * median(small.again_us));
  const std::uint64_t less = medium.list_kilobytes();
  const std::uint64_t more = large.list_kilobytes();
  fmt::print("kiln list: {} KiB with 10,000 plans, {} KiB with 100,000\n", less, more);
  CHECK(more <= less + less / 10);
}

}  // namespace
}  // namespace kiln
