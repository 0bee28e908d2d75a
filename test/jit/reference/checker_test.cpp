// A Trial's tensors: their layout, their contents, and what verifying them notices.
#include <algorithm>
#include <cmath>
#include <set>

#include "test/support/attention_case.h"
#include "test/support/cpu_trial.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

// y = -x, where both have gaps between their rows.
Graph padded_negation(int align = 0) {
  Graph graph;
  const Value x = graph.input("x", DType::f16, {"m", 3}, {32, 1}, {.align = align});
  graph.output("y", graph.pointwise("neg", {x}), DType::f16, {.stride = {32, 1}, .align = align});
  return graph;
}

void check_fault(const Verdict& verdict, std::string_view words) {
  CHECK_FALSE(verdict.passed);
  CHECK_MESSAGE(verdict.message.find(words) != std::string::npos, verdict.message);
}

TEST_CASE("each tensor has exactly its declared alignment") {
  for (const int align : {2, 4, 8, 16, 64}) {
    CpuTrial trial(padded_negation(align), {}, {{"m", 2}});
    for (const reference::Array& array : trial.tensors.arrays()) {
      CHECK(reinterpret_cast<std::uintptr_t>(array.data) % (2 * align) == align);
    }
  }
}

TEST_CASE("verifying names the first fault, changes no element, and forgets the fault on a reset") {
  CpuTrial trial(padded_negation(), {.inputs = {{"x", {1, 2, 3, 4, 5, 6}}}}, {{"m", 2}});
  const Numbers right{-1, -2, -3, -4, -5, -6};
  unsigned char *x = trial.tensors.array("x").data, *y = trial.tensors.array("y").data;
  unsigned char* workspace = trial.tensors.workspace(100);
  check_fault(trial.tensors.verify(), "y[0, 0] is -nan, but should be -1");
  check_fault(trial.judge("y", {-1, -2, -3, -4, 9, 9}), "y[1, 1] is 9, but should be -5");

  for (const auto& [place, words] :
       {std::pair{x + 64, "x[1, 0] is 4.02734375, but it is an input and was 4"},
        {x + 6, "x: a byte outside its elements was written, 6 bytes from"},
        {y - 1, "y: a byte outside its elements was written, -1 bytes from"},
        {y + 70, "y: a byte outside its elements was written, 70 bytes from"},
        {workspace + 100, "the workspace: a byte outside its elements was written, 100 bytes from"}}) {
    trial.tensors.reset();
    workspace[99] = 0;
    CHECK(trial.judge("y", right).passed);
    *place = 7;
    check_fault(trial.tensors.verify(), words);
    CHECK(trial.get("y") == right);
  }
}

TEST_CASE("an output that overwrites an input is held against the input as it was") {
  Graph graph;
  const Value x = graph.input("x", DType::f32, {2});
  graph.output("y", graph.add(x, x), DType::f32, {.alias = "x"});
  CpuTrial trial(graph, {.inputs = {{"x", {1, 2}}}});
  CHECK(trial.judge("y", {2, 4}).passed);
  CHECK(trial.get("x") == Numbers{2, 4});
  trial.tensors.reset();
  CHECK(trial.get("x") == Numbers{1, 2});
  CHECK_FALSE(trial.tensors.verify().passed);
}

TEST_CASE("an input with a stride of 0 repeats its elements, for the reference too") {
  Graph graph;
  graph.output("y", graph.input("x", DType::f32, {2, 2}, {0, 1}), DType::f32);
  CpuTrial trial(graph);
  const Numbers x = trial.get("x");
  CHECK(x == Numbers{x[0], x[1], x[0], x[1]});
  CHECK(trial.judge("y", x).passed);
}

TEST_CASE("random inputs are about normal, and follow the seed") {
  Graph graph;
  graph.output("y", graph.input("x", DType::f32, {10000}), DType::f32);
  const Numbers x = CpuTrial(graph).get("x");
  double sum = 0, squares = 0, neighbours = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    sum += x[i];
    squares += x[i] * x[i];
    neighbours += x[i] * x[(i + 1) % x.size()];
  }
  CHECK(std::abs(sum) < 400);
  CHECK(std::abs(neighbours) < 400);
  CHECK(std::abs(squares - 10000) < 600);
  CHECK(x == CpuTrial(graph).get("x"));
  CHECK(x != CpuTrial(graph, {.seed = 2}).get("x"));
}

TEST_CASE("lengths include empty and full, offsets span the tokens, and pages are shuffled") {
  const AttentionCase shape{.batch = 64, .keys = 32, .packed_q = true, .page_size = 4, .pages = 512};
  CpuTrial trial(shape.graph());
  const Numbers lengths = trial.get("lengths"), offsets = trial.get("cu_q"), table = trial.get("table");
  CHECK(*std::min_element(lengths.begin(), lengths.end()) == 0);
  CHECK(*std::max_element(lengths.begin(), lengths.end()) == 32);
  CHECK(std::is_sorted(offsets.begin(), offsets.end()));
  CHECK(offsets.front() == 0);
  CHECK(offsets.back() == 64);

  Numbers pages;
  for (std::size_t i = 0; i < table.size(); ++i) {
    const bool used = i % 8 * 4 < lengths[i / 8];
    CHECK(used == (table[i] >= 0 && table[i] < 512));
    if (used) pages.push_back(table[i]);
  }
  CHECK(std::set(pages.begin(), pages.end()).size() == pages.size());
  CHECK_FALSE(std::is_sorted(pages.begin(), pages.end()));
}

TEST_CASE("full sequences, which timings take, use all their keys") {
  const AttentionCase shape{.batch = 64, .keys = 32, .packed_q = true, .page_size = 4, .pages = 512};
  CHECK(CpuTrial(shape.graph(), {.full_sequences = true}).get("lengths") == Numbers(64, 32));
}

TEST_CASE("outputs are near saved ones within a small part of their largest element, and a NaN never is") {
  CpuTrial trial(padded_negation(), {}, {{"m", 1}});
  trial.put("y", {64, 1, 0});
  const std::vector<reference::Tensor> saved = trial.tensors.save_outputs();
  for (const auto& [last, is_near] : {std::pair(2.0, true), {2.5, false}, {NAN, false}}) {
    trial.put("y", {64, 1, last});
    CHECK(trial.tensors.outputs_are_near(saved) == is_near);
  }
}

TEST_CASE("sizes and contents that do not fit the graph are refused") {
  const auto refuses = [](std::string_view words, const Graph& graph, const TrialOptions& options,
                          List<Dim> dims) {
    check_rejects(ErrorCode::invalid_argument, words, [&] { const CpuTrial trial(graph, options, dims); });
  };
  refuses("m needs a value", padded_negation(), {}, {});
  refuses("\"y\" is not an input", padded_negation(), {.inputs = {{"y", {1}}}}, {{"m", 2}});
  refuses("x: 2 numbers were given for its 6 elements", padded_negation(), {.inputs = {{"x", {1, 2}}}},
          {{"m", 2}});

  const Graph paged =
      AttentionCase{.queries = 2, .keys = 8, .packed_q = true, .page_size = 4, .pages = 3}.graph();
  refuses("lengths[0] is 9, but must be from 0 to the 8 keys", paged, {.inputs = {{"lengths", {9}}}}, {});
  refuses("cu_q[1] is 3", paged, {.inputs = {{"cu_q", {0, 3}}}}, {});
  refuses("table[0, 1] is 3", paged, {.inputs = {{"lengths", {5}}, {"table", {0, 3}}}}, {});
}

}  // namespace
}  // namespace kiln
