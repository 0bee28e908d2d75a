// Pins: they come ahead of the ranking, travel in bundles, and are reported when they no longer build.
#include <doctest/doctest.h>

#include "test/api/session/rig.h"

namespace kiln {
namespace {

struct Pinned : Rig {
  Pinned() {
    graph.set_dims("m", {100});
    pins = session.pin(graph, "general_gemm");
  }

  static std::string chosen(const Session& by, const Graph& asked, std::int64_t m = 128) {
    return SessionAccess::record(by.plan(asked), {{"m", m}})->variant.name;
  }

  Graph graph = Linear().graph();
  Session session = open({.gpu = "h100"});
  std::vector<PinInfo> pins;
};

TEST_CASE_FIXTURE(Pinned, "a pin holds for its bucket and GPU, in every mode, until it is removed") {
  REQUIRE(pins.size() == 1);
  CHECK(pins[0].sizes == "m=65..128");
  const Session frozen = open({.gpu = "h100", .mode = Mode::fallback, .compile = false});
  CHECK(chosen(frozen, graph) == pins[0].plan);
  CHECK(chosen(frozen, Linear{.constant_weights = true}.graph()) == pins[0].plan);
  CHECK_THROWS_AS(chosen(frozen, graph, 129), Error);
  CHECK_THROWS_AS(chosen(open({.gpu = "h200", .compile = false}), graph), Error);
  CHECK(session.list().at(0).pinned);

  CHECK_THROWS_AS(session.pin(graph, "general_gem"), Error);
  CHECK(session.export_bundle(cache.root + "/bundle").pins == 1);
  CHECK(session.unpin({pins[0].key.substr(0, 8)}) == 1);
  CHECK_FALSE(session.list().at(0).pinned);
  const Session later = open({.gpu = "h100", .compile = false});
  CHECK_THROWS_AS(chosen(later, graph), Error);
  later.import_bundle(cache.root + "/bundle");
  CHECK(chosen(later, graph) == pins[0].plan);
  CHECK(cache.warnings.empty());
}

TEST_CASE_FIXTURE(Pinned, "a pin outlives its plan, and one that no longer builds is reported and kept") {
  session.clear({.all = true});
  CHECK(session.warm({graph}).plans.at(0).pinned);

  Store& store = SessionAccess::store(session);
  Pin retired = store.pins().at(0);
  retired.plan = "retired_engine[tile=1]";
  retired.sizes = "m=1..";
  ++retired.made;
  store.change_pins({retired}, {});
  const Session upgraded = open({.gpu = "h100", .mode = Mode::fallback});
  CHECK(mentions(chosen(upgraded, graph), "mma_gemm"));
  CHECK(mentions(chosen(upgraded, graph, 129), "mma_gemm"));
  CHECK(cache.warned_once("no longer builds"));
  CHECK(mentions(upgraded.pins().at(0).fault, "retired_engine"));
}

TEST_CASE_FIXTURE(Rig, "explain passes over a pin that breaks a constraint, as a launch does") {
  Graph graph = Linear().graph();
  graph.set_constraints({.batch_invariant = true});
  const Session session = open();
  SessionAccess::store(session).change_pins({{graph.to_json(), "h100", "m=1..", "general_gemm"}}, {});
  const Explanation explanation = session.explain(graph, {{"m", 128}});
  CHECK(explanation.plans.at(0).plan == session.plan(graph).prepare({{"m", 128}}).name());
  CHECK(mentions(explanation.declined.back().reason, "batch invariant"));
}

}  // namespace
}  // namespace kiln
