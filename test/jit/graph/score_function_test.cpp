// The rules of attention's score and mask functions, padding and dropout.
#include <doctest/doctest.h>

#include <set>

#include "test/jit/graph/helpers.h"
#include "test/support/attention_case.h"
#include "test/support/backward_case.h"

namespace kiln {
namespace {

struct Scored {
  AttentionResult attend(const AttentionOptions& options) { return graph.sdpa(q, k, k, options); }

  Graph graph;
  Value q = graph.input("q", DType::bf16, {"b", "s", 4, 64});
  Value k = graph.input("k", DType::bf16, {"b", "t", 2, 64});
  Value key = graph.score_index(ScoreIndex::key);
};

}  // namespace

TEST_CASE_FIXTURE(Scored, "the arguments of a function exist only inside attention") {
  const Value doubled = graph.add(key, key);
  CHECK_REFUSED(graph.output("y", doubled, DType::f32), "comes from score or score_index");
  CHECK_REFUSED(graph.reduce(graph.score(), Reduction::sum), "comes from score or score_index");
  CHECK_REFUSED(graph.sdpa(graph.add(q, doubled), k, k), "comes from score or score_index");
  CHECK_REFUSED(attend({.bias = graph.score()}), "only score_function may");
}

TEST_CASE_FIXTURE(Scored, "a function's tensors must broadcast to the scores") {
  CHECK_REFUSED(attend({.bias = graph.input("bias", DType::f32, {2, "s", "t"})}),
                "which is [batch, 4, s, t]");
  CHECK_REFUSED(attend({.bias = graph.input("wide", DType::f32, {3, 1, 1, "t"})}), "the same batch");
  CHECK_REFUSED(attend({.mask = graph.input("mask", DType::f32, {"t"})}), "must be boolean");
  const Value table = graph.input("table", DType::i32, {"b", 9}),
              lengths = graph.input("lengths", DType::i32, {"b"});
  const Value pages = graph.input("pages", DType::bf16, {"n", 16, 2, 64});
  CHECK_REFUSED(
      graph.sdpa(
          q, pages, pages,
          {.seqlens_kv = lengths, .page_table = table, .bias = graph.input("by_key", DType::f32, {16})}),
      "which is [batch, 4, s, 1]");
}

TEST_CASE("a whole constant past 2^24 stays exact beside integers, and is rounded beside floats") {
  const auto file_of = [](DType dtype, double number) {
    Graph graph;
    graph.output("y", graph.pointwise("eq", {graph.input("x", dtype, {8}), graph.constant(number)}),
                 DType::i32);
    CHECK(Graph::from_json(graph.to_json()).to_json() == graph.to_json());
    return graph.to_json();
  };
  CHECK(file_of(DType::f32, 16777217) == file_of(DType::f32, 16777216));
  CHECK(file_of(DType::i32, 16777217) != file_of(DType::i32, 16777216));
  // It is written as a multiple of 256, which f32 holds, plus the rest.
  CHECK(file_of(DType::i32, 2147483647).find("255") != std::string::npos);
}

TEST_CASE_FIXTURE(Scored, "a function has a limit on its ops, and floor_div takes integers") {
  Value sum = key;
  for (int i = 1; i < max_score_ops; ++i) sum = graph.add(sum, key);
  attend({.mask_function = sum});
  CHECK_REFUSED(attend({.mask_function = graph.add(sum, key)}), "over the limit of 64");
  CHECK_REFUSED(graph.pointwise("floor_div", {key, graph.constant(0.5)}), "takes integers");
}

TEST_CASE_FIXTURE(Scored, "dropout needs a seed and a chance under 1") {
  const Value seed = graph.input("seed", DType::i32, {2});
  CHECK_REFUSED(attend({.dropout = 0.1}), "needs a seed");
  CHECK_REFUSED(attend({.seed = seed}), "needs dropout");
  CHECK_REFUSED(attend({.dropout = 1, .seed = seed}), "under 1");
  CHECK_REFUSED(attend({.dropout = 0.1, .seed = graph.input("one", DType::i32, {1})}), "must be [2]");
}

TEST_CASE("each extended case keeps its key through a file, and no two share one") {
  std::vector<Graph> graphs;
  for (const AttentionCase& one : extended_attention_cases()) graphs.push_back(one.graph());
  for (const BackwardCase& one : extended_backward_cases()) graphs.push_back(one.graph());
  std::set<std::string> keys;
  for (const Graph& graph : graphs) {
    CHECK(text_of(Graph::from_json(graph.to_json())) == text_of(graph));
    keys.insert(text_of(graph));
  }
  CHECK(keys.size() == graphs.size());
}

// Pins and timings are stored under it.
TEST_CASE("a graph of format 1 has the key that it had") {
  CHECK(text_of(BackwardCase{.queries = 3, .keys = 5}.graph())
            .ends_with("%0 %1 %2 - - - - - - - - %3 %4 %5 -> %6 %7 %8 -\n"));
  CHECK(text_of(AttentionCase{.lse = false, .amax = false}.graph())
            .ends_with("softcap=0 %0 %1 %2 - - - - - - - - -> %3 - -\n"));
}

}  // namespace kiln
