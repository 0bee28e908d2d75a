// The `kiln` program, as a user runs it.
#include <doctest/doctest.h>

#include <unistd.h>
#include <set>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "api/session/access.h"
#include "jit/engines/emit.h"
#include "jit/launch/driver.h"
#include "kiln/session.h"
#include "test/api/cli/program.h"

namespace kiln {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

constexpr const char* linear = KILN_SOURCE_DIR "/examples/graphs/linear.json";

struct Cli : Program {
  // A graph that compiles quickly.
  std::string small(const std::string& name = "small", const std::string& input = "x",
                    const char* op = "relu") const {
    Graph graph(name);
    graph.output("y", graph.pointwise(op, {graph.input(input, DType::f16, {"m", 64})}), DType::f16);
    graph.set_dims("m", {32});
    return write(op + std::string(".json"), graph.to_json());
  }

  std::string text(const Words& words) const {
    const Outcome outcome = kiln(words);
    REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
    return outcome.out;
  }

  Json json(Words words) const {
    words.emplace_back("--json");
    return Json::parse(text(words));
  }

  std::string warm(const std::string& graph) const {
    return json({"warm", graph, "--gpu", "h100"})["plans"][0]["key"];
  }

  void check_fails(int status, const Words& words, const std::string& message) const {
    const Outcome outcome = kiln(words);
    INFO(outcome.err);
    CHECK(outcome.status == status);
    CHECK(mentions(outcome.err, message));
    CHECK(outcome.out.empty());
  }
};

TEST_CASE_FIXTURE(Cli, "a pin is listed, and travels in a bundle that verifies") {
  const std::string other = path("other");
  const std::string key = json({"pin", small(), "--plan", "pointwise", "--gpu", "h100"})["pins"][0]["key"];
  CHECK(mentions(text({"list"}), "(pinned)"));
  CHECK(mentions(text({"export", path("all.kiln")}), "1 plan, 0 timings and 1 pin"));
  CHECK(json({"import", path("all.kiln"), "--cache", other})["pins"] == 1);
  CHECK(json({"warm", small("renamed", "z"), "--gpu", "h100", "--cache", other})["plans"][0]["pinned"] ==
        true);
  CHECK(json({"verify", "--cache", other})["plans"] == 1);
  CHECK(json({"pin", "--remove", key})["removed"] == 1);
  CHECK(json({"pin"})["pins"].empty());
  CHECK(kiln({"pin", small()}).status == 2);
  CHECK(kiln({"export", small()}).status == 2);
  CHECK(kiln({"import", small()}).status == 1);
  write("other/kiln.db", std::string(5000, 'x'));
  CHECK(kiln({"verify", "--cache", other}).status == 1);
}

TEST_CASE_FIXTURE(Cli, "help and version") {
  CHECK(text({"--version"}) == "kiln " + std::string(version()) + "\n");
  CHECK(mentions(text({"--help"}), "explain GRAPH"));
  CHECK(mentions(text({"warm", "--help"}), "--dry-run"));
  CHECK_FALSE(mentions(text({"list", "--help"}), "--dry-run"));
}

TEST_CASE_FIXTURE(Cli, "list and explain fit a terminal, and a shortened name is the same plan") {
  const Graph graph = Graph::from_file(linear);
  Json named = Json::parse(graph.to_json());
  named["name"] = std::string(60, 'x') + "éééééééééééééééééééééééééééééé";
  json({"warm", write("long.json", named.dump()), "--gpu", "rtx-pro-6000", "--dim", "m=1"});
  const Words explain{"explain", linear, "--gpu", "h100", "--dim", "m=600"};
  const std::string explained = text(explain);
  std::istringstream lines(text({"list"}) + explained + text({"explain", linear, "--gpu", "a100"}));
  for (std::string line; std::getline(lines, line);) CHECK_MESSAGE(line.size() <= 100, line);
  CHECK(mentions(text({"list", "--wide"}), json({"list"})["plans"][0]["plan"].get<std::string>()));

  const std::string whole = json(explain)["plans"][0]["plan"];
  const std::size_t start = explained.find(" 1. ") + 4;
  const std::string pasted = explained.substr(start, explained.find(" 2. ") - start);
  CHECK(pasted.size() < whole.size() / 2);
  CHECK(emit_plan(canonicalize(GraphAccess::def(graph)).problem, gpu_named("h100"), pasted).variant.name ==
        whole);
}

TEST_CASE_FIXTURE(Cli, "a second process finds what the first compiled, and show describes it") {
  const Words command{"warm", linear, "--gpu", "h100", "--dim", "m=4096"};
  const Json first = json(command);
  const Json& kernels = first["plans"][0]["kernels"];
  CHECK(first["compiled"] == std::set<Json>(kernels.begin(), kernels.end()).size());
  CHECK(first["hits"] == 0);
  const Json& plan = first["plans"].at(0);
  CHECK(plan["name"] == "linear");
  CHECK(plan["gpu"] == "h100");
  CHECK(plan["time_us"].is_null());
  CHECK(plan["kernels"][0]["dynamic_smem"] > 48 * 1024);
  CHECK(
      json(command) ==
      Json{
          {"compiled", 0}, {"hits", 1}, {"timed", 0}, {"plans", first["plans"]}, {"skipped", Json::array()}});
  CHECK(json({"list"})["plans"] == first["plans"]);
  CHECK(json({"explain", linear, "--gpu", "h100", "--dim", "m=4096"})["plans"][0]["plan"] == plan["plan"]);

  const std::string prefix = plan["key"].get<std::string>().substr(0, 6);
  CHECK(mentions(text({"list"}), prefix));
  const Json shown = json({"show", prefix});
  CHECK(Graph::from_json(shown["graph"].dump()).name() == "linear");
  const Json& groups = shown["launches"][0]["patch_groups"];
  const auto moves_with_m = [&](const char* tensor) {
    const Json& slots = groups["symbols"]["m"];
    return std::count(slots.begin(), slots.end(), groups["tensors"][tensor].at(0)) != 0;
  };
  CHECK(moves_with_m("x"));
  CHECK_FALSE(moves_with_m("w"));
  const std::string page = text({"show", prefix});
  for (const char* part : {"Knobs of", "tensor_map", "address of bias", "registers", "Timings"})
    CHECK(mentions(page, part));
  CHECK(mentions(text({"show", prefix, "--source"}), "__global__"));
}

TEST_CASE_FIXTURE(Cli, "a dry run lists sizes, and touches no cache") {
  const auto values = [&](const std::string& dim) {
    return json({"warm", linear, "--dry-run", "--dim", dim})["graphs"][0]["dims"]["m"]
        .get<std::vector<int>>();
  };
  CHECK(values("m=7, 3,7") == std::vector{7, 3});
  const std::vector<int> range = values("m=1..8191");
  CHECK(range.front() == 1);
  CHECK(range.back() == 8191);
  CHECK(range.size() > 4);
  CHECK(range.size() < 64);
  CHECK(mentions(text({"warm", linear, "--dry-run"}), "m=1,128,4096"));
  CHECK(json({"list"}) == Json{{"plans", Json::array()}});
  CHECK(access(folder.c_str(), F_OK) != 0);
}

TEST_CASE_FIXTURE(Cli, "explain covers every size, and gives reasons") {
  const Json explained = json({"explain", linear, "--gpu", "a100"});
  CHECK(explained["dims"] == Json{{"m", 1}});
  CHECK(explained["other_dims"].size() == 2);
  CHECK(explained["plans"][0]["launches"] >= 1);
  CHECK(mentions(text({"explain", linear, "--gpu", "a100", "--wide"}),
                 explained["declined"].at(0)["reason"].get<std::string>()));
}

TEST_CASE_FIXTURE(Cli, "clear removes what it is told to, and nothing on a mistake") {
  const std::string first = warm(small());
  const std::string second = warm(small("other", "x", "neg"));
  check_fails(2, {"clear"}, "--all");
  check_fails(2, {"clear", first, "xyz"}, "xyz");
  check_fails(2, {"clear", "--all", "--cache", ""}, "--cache needs a value");
  check_fails(2, {"clear", "--all", "--older-than", "30"}, "as in 30d");
  CHECK(json({"clear", "--stale", "--older-than", "1d"})["removed"] == 0);
  CHECK(json({"clear", "--all", "--cache", path("elsewhere")})["removed"] == 0);
  CHECK(text({"clear", first.substr(0, 10)}) == "removed 1 plan\n");
  CHECK(json({"list"})["plans"].at(0)["key"] == second);
  CHECK(json({"clear", "--all"})["removed"] == 1);
}

TEST_CASE_FIXTURE(Cli, "names reach no terminal as control characters, and survive in JSON") {
  const std::string name = "\x1b[2J\r\a\xc2\x9b'; DROP TABLE plans";
  const std::string graph = small(name, name);
  const std::string key = warm(graph);
  CHECK(json({"list"})["plans"][0]["name"] == name);
  for (const Words& words : {Words{"warm", graph, "--gpu", "h100"},
                             {"warm", graph, "--dry-run"},
                             {"list"},
                             {"list", "--json"},
                             {"show", key},
                             {"explain", graph, "--gpu", "h100"},
                             {"warm", path(name)},
                             {"show", name}}) {
    const Outcome outcome = kiln(words);
    CHECK(mentions(outcome.out + outcome.err, "\\u001b[2J"));
    CHECK((outcome.out + outcome.err).find_first_of("\x1b\r\a\x9b") == std::string::npos);
  }
}

TEST_CASE_FIXTURE(Cli, "bad input has status 2, and a message that names the cause") {
  check_fails(2, {}, "usage");
  check_fails(2, {"wram"}, "did you mean \"warm\"");
  check_fails(2, {"--json", "list"}, "after the command");
  check_fails(2, {"list", "--jsno"}, "--json");
  check_fails(2, {"list", "extra"}, "only flags");
  check_fails(2, {"warm"}, "GRAPH");
  check_fails(2, {"warm", path("absent.json")}, "absent.json: cannot read");
  check_fails(2, {"warm", linear, write("bad.json", R"({"input": {}})")}, "bad.json: unknown key \"input\"");
  check_fails(2, {"warm", linear, "--gpu", "h1000"}, "such as sm_86:72");
  check_fails(2, {"warm", linear, "--mode", "fallbak"}, "did you mean \"fallback\"");
  check_fails(2, {"warm", linear, "--jobs", "-1"}, "--jobs is -1");
  for (const char* dim : {"m", "m=", "m=1,", "m=-1", "m=1.5", "m=1..", "m=1,n=2", "m=99999999999999999999"}) {
    check_fails(2, {"warm", linear, "--dim", dim}, "as in m=1,16,4096");
  }
  check_fails(2, {"warm", linear, "--dim", "m=9..1"}, "is empty");
  check_fails(2, {"warm", linear, "--dim", "m=1..9999999999"}, "must be from 0 to");
  check_fails(2, {"explain", linear, "--dim", "M=1"}, "did you mean \"m\"");
  check_fails(2, {"show", "abc"}, "no cached plan");
  const char* no_dims =
      R"({"inputs": {"x": {"dtype": "f32", "shape": ["n"]}}, "outputs": {"y": {"dtype": "f32", "value": "x"}}})";
  check_fails(2, {"run", write("copy.json", no_dims)}, "--dim n=");
}

TEST_CASE_FIXTURE(Cli, "a cache that cannot be written fails warm and doctor") {
  const Json healthy = json({"doctor"});
  CHECK(mentions(healthy["nvrtc"]["detail"], "NVRTC"));
  CHECK(healthy["gpu"]["ok"] == has_gpu());
  const std::string blocked = write("file", "") + "/cache";
  check_fails(1, {"warm", small(), "--gpu", "h100", "--cache", blocked}, blocked);
  CHECK(kiln({"doctor", "--cache", blocked}).status == 1);
}

TEST_CASE_FIXTURE(Cli, "run checks a plan and stores its time, or says that it needs a GPU") {
  if (!has_gpu()) {
    check_fails(1, {"run", small(), "--gpu", "h100"}, "run needs a GPU");
    check_fails(1, {"warm", small()}, "--gpu h100");
    return;
  }
  const Json result = json({"run", small(), "--check"})["results"].at(0);
  CHECK(result["passed"] == true);
  CHECK(result["dims"] == Json{{"m", 32}});
  CHECK(result["time_us"] > 0);
  const Json stored = json({"list"})["plans"].at(0);
  CHECK(stored["time_us"] == result["time_us"]);
  CHECK(json({"show", stored["key"]})["timings"].at(0)["sizes"] == "m=32");
  CHECK(json({"run", small(), "--plan", result["plan"]})["results"][0]["plan"] == result["plan"]);
  check_fails(2, {"run", small(), "--plan", "no_such_engine[]"}, "no_such_engine");
}

}  // namespace
}  // namespace kiln
