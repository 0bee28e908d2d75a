// kiln warm with a model, a recording and stale plans, and how unusual plans are listed and shown.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "api/session/access.h"
#include "test/api/cli/program.h"
#include "test/support/linear.h"
#include "test/support/sample_plans.h"

namespace kiln {
namespace {

using Json = nlohmann::json;

constexpr const char* llama = KILN_SOURCE_DIR "/examples/models/Llama-3.1-8B.json";
// Its heads are too narrow for attention, so that only GEMMs are compiled.
constexpr const char* tiny = R"({"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 16,
                                 "vocab_size": 64, "hidden_act": "silu"})";

struct Warming : Program {
  Outcome warm(std::vector<std::string> words) const {
    words.insert(words.begin(), {"warm", "--gpu", "h100", "--mode", "fallback", "--json"});
    return kiln(words);
  }

  Json result(const std::vector<std::string>& words) const {
    const Outcome outcome = warm(words);
    REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
    return Json::parse(outcome.out);
  }
};

TEST_CASE_FIXTURE(Warming, "a model is warmed once, and what it skips is reported") {
  const std::string config = write("config.json", tiny);
  const Json first = result({"--model", config, "--max-tokens", "1"});
  CHECK(first["plans"].at(0)["name"] == "q_proj+k_proj+v_proj+o_proj+gate_proj+up_proj+down_proj+lm_head");
  CHECK(first["plans"].at(1)["name"] == "gate_up_proj");
  CHECK(first["skipped"].back()["name"] == "attention");
  CHECK(result({"--model", path(""), "--max-tokens", "1"})["hits"] == first["plans"].size());
  CHECK(
      mentions(kiln({"warm", "--model", config, "--dry-run"}).err, "skipped attention: sdpa: the head size"));
}

TEST_CASE_FIXTURE(Warming, "the flags reach a model's graphs") {
  const Json graphs =
      result({"--model", llama, "--dry-run", "--tp", "2", "--dtype", "float16", "--max-tokens", "100",
              "--fused-qkv", "--dim", "keys=30000", "--max-sms", "116", "--batch-invariant"})["graphs"];
  for (const Json& graph : graphs)
    CHECK(graph["constraints"] == Json{{"max_sms", 116}, {"batch_invariant", true}});
  CHECK(graphs[0]["inputs"]["w"]["shape"] == Json{4096, 3072});
  CHECK(graphs[0]["inputs"]["w"]["dtype"] == "f16");
  CHECK(graphs[0]["dims"]["m"].back() == 100);
  CHECK(graphs.back()["dims"]["keys"] == Json::array({30000}));
}

TEST_CASE_FIXTURE(Warming, "a bad model or flag is bad input") {
  const std::string config = write("config.json", tiny);
  const std::pair<std::vector<std::string>, const char*> faults[] = {
      {{"--model", write("t5.json", R"({"d_model": 512})")}, "t5.json: the key \"hidden_size\" is missing"},
      {{"--model", path("absent.json")}, "absent.json: cannot read"},
      {{"--model", write("long.json", std::string(17 << 20, ' '))}, "limit of 16 MiB"},
      {{"--model", config, "--tp", "3"}, "config.json: --tp 3 does not divide num_attention_heads"},
      {{"--model", config, "--tp", "0"}, "--tp is 0"},
      {{"--model", config, "--max-tokens", "8k"}, "--max-tokens is 8k"},
      {{"--model", config, "--dtype", "e4m3"}, "--dtype is e4m3"},
      {{"--model", config, "--max-sms", "all"}, "--max-sms is all"},
      {{"--model", config, "--budget", "5"}, "need --tune"},
      {{"--model", config, "--tune", "--budget", "20000"}, "from 1 ms to 10 s"},
      {{"--stale", "--tp", "2"}, "need --model"}};
  for (const auto& fault : faults) {
    const Outcome outcome = warm(fault.first);
    CHECK(outcome.status == 2);
    CHECK_MESSAGE(mentions(outcome.err, fault.second), outcome.err);
  }
}

TEST_CASE_FIXTURE(Warming, "list and show give a time, a rate and a margin, and show a library call") {
  Graph graph("product");
  const Value x = graph.input("x", DType::bf16, {1000, 1000});
  graph.output("y", graph.matmul(x, graph.input("w", DType::bf16, {1000, 1000})), DType::bf16);
  const Session session({.cache_dir = folder, .gpu = "h100"});
  SessionAccess::record_timing(session.plan(graph, {"cublaslt[algorithm=1]"}), {}, 5);
  SessionAccess::record_timing(session.plan(graph, {"cublaslt[algorithm=2]"}), {}, 4);
  const Json plans = Json::parse(kiln({"list", "--json"}).out)["plans"];
  const Json& winner = plans.at(plans[0]["time_us"] == 4 ? 0 : 1);
  CHECK(winner["tflops"] == 500);
  CHECK(winner["margin"] == 0.25);
  CHECK(mentions(kiln({"list"}).out, "4.00 us  500.0    +25.0%"));
  const std::string shown = kiln({"show", winner["key"]}).out;
  for (const char* part : {"+25.0%", "Launch 1: cublasLtMatmul", "5.00 us  cublaslt["})
    CHECK_MESSAGE(mentions(shown, part), shown);
}

TEST_CASE_FIXTURE(Warming, "show gives the knobs of each piece of a plan") {
  const Session session({.cache_dir = folder, .gpu = "h100"});
  const Plan plan = session.plan(Linear{}.graph(), {"hopper_split<=640|hopper_gemm"});
  const Outcome outcome = kiln({"show", SessionAccess::record(plan, {{"m", 4}})->key.hex()});
  REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
  const std::size_t first = outcome.out.find("Knobs of hopper_split\n");
  const std::string knobs = outcome.out.substr(first, outcome.out.find("Launch 1") - first);
  CHECK_MESSAGE(mentions(knobs, "Knobs of hopper_gemm\n"), knobs);
  CHECK_MESSAGE(knobs.find_first_of("[]<|") == std::string::npos, knobs);
}

TEST_CASE_FIXTURE(Warming, "a recording has a graph on each line") {
  const auto line = [](int m) {
    Graph graph = Linear{}.graph();
    graph.set_dims("m", {m});
    return Json::parse(graph.to_json()).dump() + "\n";
  };
  const Json graphs = result({write("run.jsonl", line(8) + line(512) + line(8)), "--dry-run"})["graphs"];
  REQUIRE(graphs.size() == 2);
  CHECK(graphs[1]["dims"]["m"] == Json::array({512}));
}

TEST_CASE_FIXTURE(Warming, "a stale plan is shown even if its graph is no longer valid") {
  PlanRecord old = sample_plan(0);
  old.graph = R"({"retired": true})";
  REQUIRE_FALSE(open().put_plan(old));
  const Outcome outcome = kiln({"show", old.key.hex()});
  CHECK_MESSAGE(outcome.status == 0, outcome.err);
  CHECK(mentions(outcome.out, "address of #2"));
}

TEST_CASE_FIXTURE(Warming,
                  "stale plans are rebuilt for all the sizes that they served, which is no use of them") {
  CHECK(result({"--stale"})["plans"].empty());
  const Session session({.cache_dir = folder, .gpu = "h100", .mode = Mode::fallback});
  const PlanRecord current = *SessionAccess::record(session.plan(Linear{}.graph()), {{"m", 4}});
  const auto leave = [&](const char* sizes, const char* gpu) {
    PlanRecord old = current;
    old.key = hash_fields({sizes, gpu});
    old.build = "an older build";
    old.sizes = sizes;
    old.gpu = gpu;
    REQUIRE_FALSE(SessionAccess::store(session).put_plan(old));
  };
  leave("m=20..300", "h100");
  leave("m=100000..", "h100");
  leave("", "h100");
  leave("m=1..8", "a100");
  run_sql("UPDATE plans SET last_used = 1");

  const Json rebuilt = result({"--stale"});
  CHECK(ask_sql("SELECT max(last_used) FROM plans WHERE build = 'an older build'") == 1);
  CHECK(rebuilt["hits"] == 0);
  REQUIRE(rebuilt["skipped"].size() == 2);
  CHECK(mentions(rebuilt["skipped"][0]["reason"], "forced by name"));
  CHECK(rebuilt["skipped"][1]["name"] == "1 stale plan for a100");

  CHECK(session.clear({.stale = true}) == 4);
  const Session strict({.cache_dir = folder, .gpu = "h100", .mode = Mode::fallback, .compile = false});
  const WarmResult found =
      strict.warm({Linear{}.graph()}, {.dims = {{"m", {200000}}}, .ranges = {{"m", {20, 300}}}});
  CHECK(found.hits == rebuilt["plans"].size());
}

TEST_CASE_FIXTURE(Warming, "doctor reports a damaged cache, and leaves it alone") {
  fill(20);
  const std::string whole = file_bytes(database), cut = whole.substr(0, whole.size() - 4096);
  set_file_bytes(database, cut);
  const Outcome outcome = kiln({"doctor", "--json"});
  CHECK(outcome.status == 1);
  CHECK(Json::parse(outcome.out)["cache"]["ok"] == false);
  CHECK(file_bytes(database) == cut);
}

}  // namespace
}  // namespace kiln
