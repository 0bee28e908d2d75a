// Options, warming, listing, clearing and explaining, none of which needs a GPU.
#include <algorithm>
#include <cstdlib>

#include "test/api/session/rig.h"
#include "test/support/child.h"
#include "test/support/sample_plans.h"

namespace kiln {
namespace {

struct Offline {
  ScratchCache cache;
  const Session session{{.cache_dir = cache.folder, .gpu = "h100", .mode = Mode::fallback}};
};

std::vector<std::string> sizes_of(const WarmResult& result) {
  std::vector<std::string> sizes(result.plans.size());
  std::transform(result.plans.begin(), result.plans.end(), sizes.begin(),
                 [](auto& plan) { return plan.sizes; });
  return sizes;
}

TEST_CASE("the environment fills in what the options leave empty") {
  const ScratchCache cache;
  CHECK(Child([&] {
          setenv("KILN_CACHE_DIR", cache.folder.c_str(), 1);
          setenv("KILN_MODE", "fallback", 1);
          setenv("KILN_COMPILE", "never", 1);
          const Session session({.gpu = "h100"});
          CHECK(SessionAccess::store(session).folder() == cache.folder);
          CHECK(SessionAccess::mode(session) == Mode::fallback);
          CHECK(SessionAccess::mode(Session({.mode = Mode::best})) == Mode::best);
          check_rejects(ErrorCode::not_cached, "KILN_COMPILE=never", [&] { session.warm({rectifier()}); });
          for (const std::string variable : {"KILN_MODE", "KILN_COMPILE", "KILN_LOG"}) {
            setenv(variable.c_str(), "nevr", 1);
            check_rejects(ErrorCode::invalid_argument, variable + ": \"nevr\" is not",
                          [] { return Session(); });
            setenv(variable.c_str(), "", 1);
          }
        }).succeeds());
}

TEST_CASE_FIXTURE(Offline, "warm builds each bucket once, from values, ranges and repeated graphs") {
  Graph graph = Linear{}.graph();
  graph.set_dims("m", {128, 100, 1});
  std::vector<int> progress;
  const WarmResult first =
      session.warm({graph, graph}, {.jobs = 4, .progress = [&](const PlanInfo&, int done, int total) {
                                      progress.insert(progress.end(), {done, total});
                                    }});
  REQUIRE(first.plans.size() == 2);
  CHECK(first.plans[1].sizes == "m=65..128");
  CHECK(progress == std::vector{1, 2, 2, 2});
  CHECK(first.hits == 0);
  CHECK(first.compiled == session.counters().compiles);
  CHECK(sizes_of(session.warm({graph}, {.dims = {{"m", {70}}}})) == std::vector<std::string>{"m=65..128"});

  const WarmResult all = session.warm({graph}, {.ranges = {{"m", {1, 8192}}}});
  CHECK(all.hits == 2);
  CHECK(session.list().size() == all.plans.size());
  CHECK(session.counters().compiles <= 4);
  const Plan plan =
      Session({.cache_dir = cache.folder, .gpu = "h100", .mode = Mode::fallback, .compile = false})
          .plan(graph);
  for (std::int64_t m = 1; m <= 8192; m += 1 + m / 8) CHECK_NOTHROW(plan.workspace_bytes({{"m", m}}));
  CHECK_NOTHROW(plan.workspace_bytes({{"m", 8192}}));
}

TEST_CASE_FIXTURE(Offline, "warm says what is wrong with its sizes, and compiles nothing") {
  const auto rejects = [&](const WarmOptions& options, std::string_view words) {
    check_rejects(ErrorCode::invalid_argument, words, [&] {
      session.warm({rectifier(), Linear{}.graph()}, options);
    });
  };
  rejects({}, "linear: the choice of plan depends on m, which has no values");
  rejects({.dims = {{"m", {1}}, {"mm", {1}}}}, "no graph has the symbol \"mm\"");
  rejects({.dims = {{"m", {-1}}}}, "m is -1");
  rejects({.ranges = {{"m", {9, 1}}}}, "m=9..1 is empty");
  rejects({.ranges = {{"m", {1, std::int64_t{1} << 40}}}}, "m is 1099511627776");
  rejects({.jobs = -1}, "jobs is -1");
  CHECK(session.counters().compiles == 0);
}

TEST_CASE_FIXTURE(Offline, "an exception from the progress callback reaches the caller") {
  const WarmOptions options{.jobs = 2,
                            .progress = [](const PlanInfo&, int, int) { throw std::range_error("stop"); }};
  CHECK_THROWS_AS(session.warm({rectifier(), rectifier(64, {.align = 4})}, options), std::range_error);
}

TEST_CASE_FIXTURE(Offline, "list shows a plan with its timing, and clear removes only what it names") {
  const PlanInfo warmed = session.warm({rectifier()}).plans.at(0);
  CHECK(warmed.name == "rectifier");
  CHECK(warmed.gpu == "h100");
  CHECK(warmed.kernels.at(0).bytes > 0);
  CHECK_FALSE(warmed.time_us);
  CHECK_FALSE(warmed.stale);
  SessionAccess::record_timing(session.plan(rectifier()), {{"m", 4}}, 2.5);
  CHECK(session.list().at(0).time_us == 2.5);

  REQUIRE_FALSE(SessionAccess::store(session).put_plan(sample_plan(1)));
  CHECK_THROWS_AS(session.clear({.keys = {warmed.key, "no such key"}}), Error);
  CHECK(session.clear({.older_than = std::chrono::hours(1)}) == 0);
  CHECK(session.clear({.stale = true}) == 1);
  CHECK(session.clear({.keys = {warmed.key.substr(0, 8)}}) == 1);
  CHECK(session.list().empty());
  CHECK(session.warm({rectifier()}).compiled == 1);
}

TEST_CASE("explain ranks without compiling, and says why engines decline") {
  const ScratchCache cache;
  const Session session({.cache_dir = cache.folder, .gpu = "a100"});
  const Explanation explanation = session.explain(Linear{}.graph(), {{"m", 128}});
  CHECK(explanation.plans.at(0).launches == 1);
  CHECK(std::any_of(explanation.declined.begin(), explanation.declined.end(),
                    [](auto& declined) { return declined.engine == "hopper_gemm"; }));
  CHECK(session.counters().compiles == 0);
  check_rejects(ErrorCode::invalid_argument, "depends on m", [&] { session.explain(Linear{}.graph()); });
}

TEST_CASE("a session gives one with its options for another kind of GPU") {
  Rig rig;
  const Session session = rig.open({.compile = false});
  rig.recorder.major_version = {9, 8};
  const Session first = session.for_device(0);
  const Plan plan = session.for_device(1).plan(rectifier());
  CHECK_THROWS_WITH(plan.prepare({{"m", 8}}, 1), doctest::Contains("KILN_COMPILE"));

  rig.open().for_device(1).plan(rectifier()).prepare({{"m", 8}}, 1);
  plan.prepare({{"m", 8}}, 1);
  CHECK_THROWS_WITH(first.plan(rectifier()).prepare({{"m", 8}}, 0), doctest::Contains("KILN_COMPILE"));
}

}  // namespace
}  // namespace kiln
