// The tuner on the recording driver, with a timer and a cuBLASLt that the tests script.
#include "api/tuning/tune.h"

#include <cmath>
#include <cstdlib>
#include <future>
#include <map>

#include "api/ops/attention.h"
#include "api/tuning/candidates.h"
#include "jit/vendor/cublaslt/library.h"
#include "test/api/session/rig.h"
#include "test/support/kernel_cases.h"

namespace kiln {
namespace {

struct ScriptedLibrary : VendorLibrary {
  int version() const override { return release; }
  std::vector<std::vector<int>> suggest(const void* /*call*/, int /*most*/) const override {
    return {{release, 1, 66, 20, 1, 0, 0, 3, 35, 0, 2}};
  }
  bool run(const void* call, CUstream stream) const override {
    calls.emplace_back(*static_cast<const cublaslt::Call*>(call), stream);
    return true;
  }

  int release = 130100;
  mutable std::vector<std::pair<cublaslt::Call, CUstream>> calls;
};

struct Tuned : ScriptedLibrary, Rig {
  Tuned() : Rig(this) {
    graph.set_dims("m", {100});
    ranked = test::ranked_plans(graph);
    // Compiled once for all the cases.
    static const ScratchCache compiled;
    const Session builder = open({.cache_dir = compiled.folder});
    for (int place = 0; place < 3; ++place) builder.plan(graph, {ranked.at(place)}).prepare({{"m", 100}});
    builder.export_bundle(cache.root + "/kernels.kiln");
    setenv("KILN_CACHE_PATH", (cache.root + "/kernels.kiln").c_str(), 1);
  }
  ~Tuned() override { unsetenv("KILN_CACHE_PATH"); }

  // A plan takes 10 us, unless `times` has the start of its name.
  WarmResult tune(int candidates, const SessionOptions& options = {.mode = Mode::own}) {
    const auto timer = [&](const tuning::Benchmark& benchmark) {
      std::vector<tuning::Outcome> outcomes;
      for (const Plan& plan : benchmark.plans) {
        measured.push_back(plan.prepare(benchmark.dims).name());
        outcomes.push_back({10, "y[0, 0] is wrong"});
        for (const auto& [start, time_us] : times) {
          if (measured.back().starts_with(start)) outcomes.back().time_us = time_us;
        }
      }
      return outcomes;
    };
    return tuning::tune(open(options), {graph}, {}, {.candidates = candidates}, timer);
  }

  std::string chosen(const SessionOptions& options = {.mode = Mode::own}, std::int64_t m = 128) {
    return open(options).plan(graph).prepare({{"m", m}}).name();
  }

  Graph graph = Linear{.activation = ""}.graph();
  std::vector<std::string> ranked, measured;
  std::map<std::string, double> times;
};

TEST_CASE_FIXTURE(Tuned, "a second tuning times nothing, and a third only the new candidate") {
  times = {{ranked[1], 8}, {ranked[2], 4}};
  CHECK(chosen() == ranked[0]);
  const WarmResult first = tune(2);
  CHECK(first.timed == 2);
  CHECK(first.plans.at(0).plan == ranked[1]);
  CHECK(first.plans.at(0).margin == doctest::Approx(0.25));
  CHECK(first.plans.at(0).tflops == doctest::Approx(2.0 * 100 * 256 * 128 / 8e6));
  CHECK(chosen({.compile = false}) == ranked[1]);

  const WarmResult second = tune(2);
  CHECK(second.timed == 0);
  CHECK(second.hits == 1);
  CHECK(tune(3).timed == 1);
  CHECK(measured == std::vector(ranked.begin(), ranked.begin() + 3));
  CHECK(chosen({.compile = false}) == ranked[2]);
  CHECK(cache.warnings.empty());
}

TEST_CASE_FIXTURE(Tuned, "a compile that runs out of time does not rule its plan out") {
  times = {{ranked.at(3), 1}};
  setenv("KILN_COMPILE_TIMEOUT", "0.01", 1);
  CHECK_THROWS_WITH_AS(tune(4), doctest::Contains("KILN_COMPILE_TIMEOUT"), Error);
  unsetenv("KILN_COMPILE_TIMEOUT");
  CHECK(tune(4).plans.at(0).plan == ranked[3]);
}

TEST_CASE_FIXTURE(Tuned, "timings outlive their plan, and choose for their own bucket and GPU alone") {
  times = {{ranked[1], 8}};
  const Session session = open();
  session.clear({.keys = {tune(2).plans.at(0).key}});
  CHECK(chosen() == ranked[1]);
  CHECK(session.explain(graph, {{"m", 65}}).plans.at(0).plan == ranked[1]);
  CHECK(open({.gpu = "h200"}).explain(graph, {{"m", 65}}).plans.at(0).plan == ranked[0]);
  graph.set_dims("m", {129});
  CHECK(session.explain(graph, {{"m", 129}}).plans.at(0).plan == test::ranked_plans(graph).at(0));
  check_rejects(ErrorCode::unsupported, "cannot be tuned on device 0", [&] { tune(2, {.gpu = "h200"}); });
}

TEST_CASE_FIXTURE(Tuned, "ranks that tune at once time each candidate once, and take the same winner") {
  times = {{ranked[1], 8}};
  std::vector<std::future<WarmResult>> ranks(4);
  for (auto& rank : ranks) rank = std::async(std::launch::async, [&] { return tune(3); });
  for (auto& rank : ranks) CHECK(rank.get().plans.at(0).plan == ranked[1]);
  CHECK(measured.size() == 3);
}

TEST_CASE_FIXTURE(Tuned, "a candidate with wrong results is reported once, and never chosen") {
  times = {{ranked[0], HUGE_VAL}};
  CHECK(tune(2).plans.at(0).plan == ranked[1]);
  CHECK(tune(2).timed == 0);
  CHECK(cache.warned_once(ranked[0] + " is ruled out: y[0, 0] is wrong"));

  // As `kiln run --plan` would time it, at the tuned size and at another.
  const Session session = open();
  for (const int m : {100, 90}) {
    for (const int place : {0, 1})
      SessionAccess::record_timing(session.plan(graph, {ranked[place]}), {{"m", m}}, 1 + place);
    CHECK(session.explain(graph, {{"m", 100}}).plans.at(0).plan == ranked[1]);
  }
}

TEST_CASE_FIXTURE(Tuned, "a pin comes ahead of timings, and its bucket is not timed") {
  times = {{ranked[1], 8}};
  tune(2);
  open().pin(graph, ranked[0]);
  CHECK(tune(3).plans.at(0).plan == ranked[0]);
  CHECK(measured.size() == 2);
  CHECK(open().explain(graph, {{"m", 65}}).plans.at(0).plan == ranked[0]);
  check_rejects(ErrorCode::invalid_argument, "from 1 to 64", [&] { tune(0); });
}

TEST_CASE_FIXTURE(Tuned,
                  "on Hopper, cuBLASLt leads only in the mode best, and only where it was measured faster") {
  const SessionOptions best{.mode = Mode::best};
  CHECK(chosen(best) == ranked[0]);
  SUBCASE("slower") {
    times = {{"cublaslt", 11}};
    CHECK(tune(1, best).timed == 2);
    CHECK(chosen(best) == ranked[0]);
  }
  SUBCASE("faster") {
    times = {{"cublaslt", 9}};
    // The one kernel serves the calls that the library declines.
    CHECK(tune(1, best).plans.at(0).kernels.size() == 1);
    CHECK(chosen(best).starts_with("cublaslt[version=130100,workspace=1,algorithm=66,"));
    CHECK(chosen() == ranked[0]);
    // The candidates that were built only to be timed are gone.
    CHECK(cache.ask_sql("SELECT count(*) FROM plans") == 2);

    ++release;
    CHECK(chosen(best) == ranked[0]);
    CHECK(cache.warned_once("belongs to cuBLASLt 130100, but version 130101 is here"));
  }
}

TEST_CASE_FIXTURE(Tuned, "a pin of another version of cuBLASLt is reported, and the ranking chooses") {
  CHECK(open().pin(graph, "cublaslt[version=130100]").at(0).fault.empty());
  CHECK(chosen().starts_with("cublaslt"));
  ++release;
  CHECK(mentions(open().pins().at(0).fault, "version 130101 is here"));
  CHECK(chosen() == ranked[0]);
  CHECK(mentions(cache.warnings.back(), "no longer builds"));
}

TEST_CASE_FIXTURE(Tuned, "a cuBLASLt step gets the caller's tensors, stream and workspace") {
  const Plan plan = open().plan(graph, {"cublaslt[version=130100,workspace=2,tile=20,cluster=3]"});
  check_rejects(ErrorCode::invalid_argument, "need 2097152",
                [&] { plan.execute(views_of(layer, 100), nullptr); });
  plan.execute(views_of(layer, 0), fake_stream(7), ample_workspace());
  CHECK(calls.empty());
  plan.execute(views_of(layer, 100), fake_stream(7), ample_workspace());
  Launch launch = plan.prepare({{"m", 5}});
  launch.resize({{"m", 100}});
  launch.run(addresses_of(views_of(layer, 100)), fake_stream(7), ample_workspace());

  REQUIRE(calls.size() == 2);
  for (const auto& [call, stream] : calls) {
    CHECK(stream == fake_stream(7));
    CHECK(std::vector<const void*>{call.b, call.a, call.bias, call.d} == addresses_of(views_of(layer, 100)));
    CHECK(call.workspace == ample_workspace().data);
    CHECK(std::array{call.m, call.n, call.k, call.transpose_a, call.transpose_b} ==
          std::array{256, 100, 128, 1, 0});
    CHECK(std::array{call.lda, call.ldb, call.ldd} == std::array<std::int64_t, 3>{128, 128, 256});
    CHECK(call.algorithm == cublaslt::Settings{0, 20, 0, 0, 0, 0, 0, 0, 3});
  }
  CHECK(recorder.launches.empty());
}

TEST_CASE("sizes that decide no bucket are filled in: strides, the batch and the pool of pages") {
  const ops::Form heads{DType::bf16, 2}, pages{DType::bf16, 3};
  ops::Attention op{.heads = 4, .kv_heads = 2, .qk_size = 64, .v_size = 64};
  op.q = op.o = heads;
  op.k = op.v = pages;
  op.packed_queries = op.key_lengths = true;
  op.page_size = 16;
  const Graph graph = op.graph();
  const WarmOptions options{.dims = {{"tokens", {70, 90}}, {"bounds", {4}}, {"max_pages", {100000}}}};
  const std::vector<Target> targets = list_targets({graph}, options);

  REQUIRE(targets.size() == 1);
  const std::vector<std::int64_t> values = tuning::sizes_to_tune(targets[0]);
  std::map<std::string, std::int64_t> sizes;
  for (const std::string& symbol : GraphAccess::def(graph).symbols)
    sizes.emplace(symbol, values[sizes.size()]);
  CHECK(sizes["tokens"] == 90);
  CHECK(sizes["batch"] == 3);
  CHECK(sizes["max_pages"] == 32768);
  CHECK(sizes["pages"] == 3 * 32768);
  CHECK(sizes["q_stride0"] == 4 * 64);
  CHECK(sizes["k_stride0"] == 16 * 2 * 64);
}

}  // namespace
}  // namespace kiln
