// What a server needs: recordings, warming in the background, and compiles that hold up no other key.
#include <algorithm>
#include <cstdlib>
#include <future>
#include <regex>
#include <thread>

#include "api/session/recording.h"
#include "test/api/session/rig.h"
#include "test/support/child.h"

namespace kiln {
namespace {

Graph negation() {
  Graph graph("negation");
  graph.output("y", graph.pointwise("neg", {graph.input("x", DType::f32, {"m", 64})}), DType::f32);
  return graph;
}

struct Recorded : Rig {
  std::vector<Graph> read() { return read_graphs(file, SessionAccess::log(open())); }

  Session open_recording(const std::string& path, const SessionOptions& options) {
    setenv("KILN_RECORD", path.c_str(), 1);
    Session session = open(options);
    unsetenv("KILN_RECORD");
    return session;
  }

  // The misses are recorded though they fail.
  void meet(const std::vector<std::int64_t>& rows, const PlanOptions& options = {}) {
    const Plan plan = open_recording(file, {.compile = false}).plan(Linear{}.graph(), options);
    for (const std::int64_t m : rows)
      check_rejects(ErrorCode::not_cached, "KILN_COMPILE", [&] { plan.prepare({{"m", m}}); });
  }

  std::int64_t lines() const {
    const std::string text = file_bytes(file);
    return std::count(text.begin(), text.end(), '\n');
  }

  std::string file = cache.root + "/problems.jsonl";
};

TEST_CASE_FIXTURE(Recorded, "a recording has each bucket once, and warms a cache for the same run") {
  meet({100, 120, 100000});
  meet({100}, {.name = "general_gemm"});
  CHECK(lines() == 2);
  meet({99});
  CHECK(lines() == 3);
  const std::vector<Graph> graphs = read();
  CHECK(graphs.size() == 2);

  CHECK(open_recording(file, {.mode = Mode::fallback}).warm(graphs).plans.size() == 2);
  CHECK(lines() == 3);
  const Plan plan = open_recording(file, {.mode = Mode::fallback, .compile = false}).plan(Linear{}.graph());
  for (const int m : {100, 120, 100000}) plan.prepare({{"m", m}});
  CHECK(lines() == 5);
}

TEST_CASE_FIXTURE(Recorded, "processes that share a recording never mix their lines") {
  const auto run = [&] {
    for (int round = 0; round < 10; ++round) meet({1, 100, 1000});
  };
  Child other(run);
  run();
  CHECK(other.succeeds());
  CHECK(lines() == 60);
  CHECK(read().size() == 3);
}

TEST_CASE_FIXTURE(Recorded, "a recording may be edited, and a torn line is skipped") {
  meet({1, 100});
  const std::string text = file_bytes(file);
  set_file_bytes(file, "\xEF\xBB\xBF" + std::regex_replace(text, std::regex("\n"), "\r\n\r\n"));
  CHECK(read().size() == 2);
  set_file_bytes(file, text + text.substr(0, 40));
  CHECK(read().size() == 2);
  CHECK(cache.warned_once("problems.jsonl:3: the line is not whole JSON"));
  set_file_bytes(file, text.substr(0, 40) + "\n" + text);
  CHECK(read().size() == 2);
  set_file_bytes(file, text + "{}\n");
  check_rejects(ErrorCode::invalid_graph, "problems.jsonl:3", [&] { read(); });
}

TEST_CASE_FIXTURE(Recorded, "a recording's path may start with a tilde") {
  CHECK(Child([&] {
          setenv("HOME", cache.root.c_str(), 1);
          open_recording("~/problems.jsonl", {}).plan(rectifier()).prepare({{"m", 4}});
        }).succeeds());
  CHECK(lines() == 1);
}

TEST_CASE_FIXTURE(Recorded, "a recording that cannot be written is one warning") {
  file = cache.root + "/absent/problems.jsonl";
  meet({1, 100});
  CHECK(cache.warned_once("KILN_RECORD: cannot write to " + file));
}

TEST_CASE_FIXTURE(Rig, "each compile is logged with its keys and its duration") {
  std::string log;
  const Session session({.cache_dir = cache.folder,
                         .gpu = "h100",
                         .log_level = LogLevel::info,
                         .log_sink = [&](LogLevel, std::string_view line) { (log += line) += '\n'; }});
  const PlanInfo plan = session.warm({rectifier()}).plans.at(0);
  CHECK(std::regex_search(log, std::regex("rectifier: compiled kernel " + plan.kernels.at(0).key +
                                          " of plan " + plan.key + R"( in \d+\.\d\d s)")));
  log.clear();
  session.warm({rectifier()});
  CHECK(log.empty());
}

TEST_CASE_FIXTURE(Rig, "a warm in the background holds up no other key, and shares its own") {
  const Session session = open();
  const Key kernel = SessionAccess::record(plan_of(rectifier()), {{"m", 4}})->kernels.at(0).key;
  // This stands for a compile that lasts as long as the test likes.
  std::optional<CompileLock> slow_compile = SessionAccess::store(session).lock(kernel);
  auto warming = std::async(std::launch::async, [&] { return session.warm({rectifier()}); });
  std::vector<std::future<Launch>> requests(3);
  for (auto& request : requests)
    request = std::async(std::launch::async, [&] { return session.plan(rectifier()).prepare({{"m", 4}}); });

  session.plan(negation()).prepare({{"m", 4}}).run({tensor_address(0), tensor_address(1)}, fake_stream(1));
  CHECK(recorder.launches.size() == 1);
  CHECK(session.counters().compiles == 1);

  slow_compile.reset();
  CHECK(warming.get().plans.size() == 1);
  for (auto& request : requests) request.get();
  CHECK(session.counters().compiles == 2);
}

TEST_CASE_FIXTURE(Rig, "threads share one compile even where the cache has no folder") {
  set_file_bytes(cache.folder, "a file in the way");
  const Session session = open();
  std::vector<std::future<Launch>> requests(4);
  for (auto& request : requests)
    request = std::async(std::launch::async, [&] { return session.plan(rectifier()).prepare({{"m", 4}}); });
  for (auto& request : requests) request.get();
  CHECK(session.counters().compiles == 1);
}

}  // namespace
}  // namespace kiln
