// Hits, misses and rebuilds, within a process and between processes.
#include <malloc.h>

#include <cstdlib>
#include <deque>
#include <fstream>

#include "jit/compile/compiler.h"
#include "test/api/session/rig.h"
#include "test/support/child.h"

namespace kiln {
namespace {

using Counts = std::array<std::int64_t, 3>;

// Hits, misses and compiles.
Counts counts(const Session& session) {
  const Counters counters = session.counters();
  return {counters.hits, counters.misses, counters.compiles};
}

Launch use(const Session& session, const Graph& graph = rectifier()) {
  return session.plan(graph).prepare({{"m", 4}});
}

Key key_of(const Session& session, const Graph& graph, const PlanOptions& options = {}) {
  return SessionAccess::record(session.plan(graph, options), {{"m", 4}})->key;
}

// Stores the rectifier's plan with a valid checksum, after `change`.
void store_changed(const ScratchCache& cache, void (*change)(PlanRecord&)) {
  const Session session({.cache_dir = cache.folder, .gpu = "h100"});
  PlanRecord record = *SessionAccess::record(session.plan(rectifier()), {{"m", 4}});
  change(record);
  REQUIRE_FALSE(SessionAccess::store(session).put_plan(record));
}

void garble_cubin(PlanRecord& record) {
  record.kernels[0].cubin[0] = 'x';
  record.kernels[0].compiler = "NVRTC 99.0";
}

TEST_CASE_FIXTURE(Rig, "a plan is built once, and then found in memory and by other sessions") {
  const Session first = open();
  use(first);
  CHECK(counts(first) == Counts{0, 1, 1});
  const Session second = open({.gpu = "h100"});
  use(second);
  CHECK(counts(second) == Counts{1, 0, 0});
  cache.run_sql("DELETE FROM plans");
  use(first);
  CHECK(counts(first) == Counts{1, 1, 1});
  CHECK(recorder.libraries == 1);
  CHECK(cache.warnings.empty());
}

TEST_CASE_FIXTURE(Rig, "names, binding order and strides stay out of the key, and still reach the launch") {
  const auto difference = [](const char* left, const char* right, bool swapped, int stride) {
    Graph graph(left);
    const Value first = graph.input(swapped ? right : left, DType::f32, {"m", 64}, {stride, 1});
    const Value second = graph.input(swapped ? left : right, DType::f32, {"m", 64}, {stride, 1});
    graph.output("out", swapped ? graph.sub(second, first) : graph.sub(first, second), DType::f32);
    return graph;
  };
  const Session session = open();
  const void *a = tensor_address(0), *b = tensor_address(1), *out = tensor_address(2);
  use(session, difference("a", "b", false, 64)).run({a, b, out}, nullptr);
  use(session, difference("p", "q", true, 64)).run({b, a, out}, nullptr);
  use(session, difference("a", "b", false, 128)).run({a, b, out}, nullptr);
  CHECK(counts(session) == Counts{2, 1, 1});
  CHECK(recorder.launches.at(0) == recorder.launches.at(1));
  CHECK(recorder.launches.at(0).params != recorder.launches.at(2).params);
}

TEST_CASE_FIXTURE(Rig, "the mode, a forced name, the alignment and the GPU are in the key") {
  const Session session = open();
  const Key key = key_of(session, rectifier());
  const Session fallback = open({.mode = Mode::fallback});
  CHECK(key_of(fallback, rectifier()) != key);
  CHECK(counts(fallback) == Counts{0, 1, 0});
  CHECK(key_of(session, rectifier(), {use(session).name()}) != key);
  CHECK(key_of(session, rectifier(64, {.align = 4})) != key);
  CHECK(key_of(open({.gpu = "h100-pcie"}), rectifier()) != key);
  CHECK(key_of(open({.gpu = "h200"}), rectifier()) == key);
  check_rejects(ErrorCode::invalid_argument, "pointwize",
                [&] { key_of(session, rectifier(), {"pointwize"}); });
}

TEST_CASE_FIXTURE(Rig, "a plan without `constant` serves a request with it, but not the other way") {
  const Graph promised = rectifier(64, {.constant = true});
  const Session session = open();
  use(session);
  CHECK(key_of(open({.compile = false}), promised) == key_of(session, rectifier()));

  const WarmResult warmed = session.warm({promised});
  CHECK(warmed.hits == 0);
  CHECK(key_of(open(), promised).hex() == warmed.plans.at(0).key);
  session.clear({.keys = {key_of(session, rectifier()).hex()}});
  check_rejects(ErrorCode::not_cached, "rectifier: the cache in", [&] { use(open({.compile = false})); });
}

TEST_CASE_FIXTURE(Rig, "a stored plan that cannot be used is rebuilt, with one warning") {
  SUBCASE("the driver refuses its cubin") { store_changed(cache, garble_cubin); }
  SUBCASE("its table is not its kernel's") {
    store_changed(cache, [](PlanRecord& record) { record.variant.steps[0].table.bytes += 8; });
  }
  SUBCASE("it is another problem's") {
    store_changed(cache, [](PlanRecord& record) { ++record.variant.tensor_count; });
  }
  const Session session = open();
  use(session);
  CHECK(session.counters().misses == 1);
  const Session next = open();
  use(next);
  CHECK(counts(next) == Counts{1, 0, 0});
  CHECK(cache.warnings.size() == 1);
}

TEST_CASE_FIXTURE(Rig, "a refused cubin that cannot be rebuilt gives an error with both versions") {
  store_changed(cache, garble_cubin);
  check_rejects(ErrorCode::not_cached, "the driver, for CUDA 12.4, refuses a kernel that NVRTC 99.0 built",
                [&] { use(open({.compile = false})); });
  recorder.load_results.assign(10, CUDA_ERROR_NO_BINARY_FOR_GPU);
  check_rejects(ErrorCode::device, "for CUDA 12.4, refuses a kernel that " + compiler_version(),
                [&] { use(open()); });
}

TEST_CASE_FIXTURE(Rig, "a candidate that the driver refuses gives way to the next, but a full GPU does not") {
  const Graph graph = Linear{}.graph();
  const Session session = open();
  const auto candidates = session.explain(graph, {{"m", 4}}).plans;
  REQUIRE(candidates.size() >= 2);

  recorder.load_results = {CUDA_ERROR_OUT_OF_MEMORY};
  check_rejects(ErrorCode::device, "loading a kernel", [&] { use(session, graph); });
  CHECK(session.list().empty());
  recorder.load_results = {CUDA_ERROR_INVALID_IMAGE};
  CHECK(use(session, graph).name() == candidates[1].plan);
  CHECK(cache.warned_once(candidates[0].plan));
}

TEST_CASE_FIXTURE(Rig, "with no folder to write in, plans live in memory and warm fails") {
  set_file_bytes(cache.folder, "a file, not a folder");
  const Session session = open();
  use(session);
  use(session);
  CHECK(counts(session) == Counts{1, 1, 1});
  CHECK(cache.warnings.size() == 1);
  check_rejects(ErrorCode::storage, "rectifier: the plan was not stored",
                [&] { session.warm({rectifier()}); });
}

TEST_CASE_FIXTURE(Rig, "eight processes ask an empty cache for one plan, and one compiles it") {
  std::deque<Child> children;
  const std::string tally = cache.root + "/compiles";
  for (int process = 0; process < 8; ++process) {
    children.emplace_back([&] {
      const Session session = open();
      use(session);
      std::ofstream(tally, std::ios::app) << std::string(session.counters().compiles, '+');
    });
  }
  for (Child& child : children) CHECK(child.succeeds());
  CHECK(file_bytes(tally) == "+");
}

TEST_CASE_FIXTURE(Rig, "a session that has listed the cache works on both sides of a fork") {
  const Session session = open();
  session.warm({rectifier(64, {.align = 4})});
  REQUIRE(session.list().size() == 1);
  CHECK(Child([&] {
          use(session).run({tensor_address(0), tensor_address(1)}, nullptr);
          CHECK(recorder.launches.size() == 1);
        }).succeeds());
  use(session);
  CHECK(counts(session) == Counts{1, 1, 1});
}

TEST_CASE_FIXTURE(Rig, "a hit needs no NVRTC") {
  const auto hit = [&](const std::string& folder) {
    const Session session = open({.cache_dir = folder});
    setenv("KILN_LIBEXEC", "/nowhere", 1);
    use(session).run({tensor_address(0), tensor_address(1)}, nullptr);
    unsetenv("KILN_LIBEXEC");
    setenv("KILN_NVRTC", "/nowhere/libnvrtc.so", 1);
    check_rejects(ErrorCode::compiler, "NVRTC was not found", [&] { use(session, Linear{}.graph()); });
  };
  across_programs(
      "a hit needs no NVRTC", [&] { use(open()); }, hit);
}

TEST_CASE_FIXTURE(Rig, "a launch outlives its session, its plan and the cache") {
  Launch launch = use(open());
  CHECK(open().clear({.all = true}) == 1);
  launch.run({tensor_address(0), tensor_address(1)}, nullptr);
  CHECK(recorder.launches.size() == 1);
  CHECK(recorder.libraries == 1);
}

TEST_CASE_FIXTURE(Rig, "memory levels off as thousands of plans are made and dropped") {
  // With no store, the plans are quick to make and all that is kept is in memory.
  set_file_bytes(cache.folder, "");
  const Session session = open();
  const auto heap_after = [&](int first, int last) {
    for (int rows = first; rows < last; ++rows) {
      Graph graph;
      graph.output("y", graph.relu(graph.input("x", DType::f32, {rows, 64})), DType::f32);
      session.plan(graph).prepare();
    }
    return mallinfo2().uordblks;
  };
  const std::size_t early = heap_after(1000, 1500);
  CHECK(heap_after(1500, 6000) <= early + (256 << 10));
  CHECK(session.counters().misses == 5000);
  CHECK(recorder.libraries <= 3);
}

}  // namespace
}  // namespace kiln
