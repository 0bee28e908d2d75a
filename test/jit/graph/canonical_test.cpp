// What does and does not change a problem.
#include <algorithm>
#include <random>
#include <set>

#include "test/jit/graph/helpers.h"

namespace kiln {
namespace {

using enum DType;

struct Linear {
  DType dtype = bf16;
  Size rows = "m";
  std::vector<Size> x_stride = {};
  InputOptions x_options = {};
  const char* op = "add";
  double factor = 2;
  bool swapped = false;

  Graph graph() const {
    Graph graph;
    const Value bias = graph.input("bias", f32, {32});
    const Value x = graph.input("x", dtype, {rows, 64}, x_stride, x_options);
    const Value gemm = graph.matmul(x, graph.input("w", dtype, {64, 32}, {1, 64}));
    const Value sum = graph.pointwise(op, {swapped ? bias : gemm, swapped ? gemm : bias});
    graph.output("y", graph.mul(sum, graph.constant(factor)), bf16);
    return graph;
  }
  std::string text() const { return text_of(graph()); }
};

// Stored timings are found by this text, so a change to it loses them.
TEST_CASE("the canonical form of a linear layer") {
  const CanonicalGraph linear = canonical(Linear{.x_stride = {"pitch", 1}}.graph());
  CHECK(linear.problem.text() ==
        "input %0 bf16 [$0,64] [$1,1] align=16\n"
        "input %1 bf16 [64,32] [1,$2] align=16\n"
        "input %3 f32 [32] [1] align=16\n"
        "output %6 bf16 [$0,32] [$3,1] align=16\n"
        "matmul bf16 %0 %1 -> %2\n"
        "add %2 %3 -> %4\n"
        "constant 2 -> %5\n"
        "mul %4 %5 -> %6\n");
  CHECK(linear.bindings == std::vector{1, 2, 0, 3});
  CHECK(linear.variables == std::vector<Expr>{Expr::variable(0), Expr::variable(1), 64, 32});
  CHECK(linear.problem.size_count == 1);
  CHECK(linear.problem.variable_count == 4);
}

TEST_CASE("names, pitches and the order of commutative operands do not matter") {
  for (const Linear& same : {Linear{.rows = "tokens"}, Linear{.x_stride = {128, 1}},
                             Linear{.x_options = {.align = 128}}, Linear{.swapped = true}}) {
    CHECK(same.text() == Linear().text());
  }
}

TEST_CASE("all that decides a kernel matters") {
  const std::vector<Linear> variants{{},
                                     {.dtype = f16},
                                     {.rows = 128},
                                     {.rows = 1},
                                     {.x_stride = {1, "m"}},
                                     {.x_stride = {1024, 8}},
                                     {.x_options = {.align = 8}},
                                     {.x_options = {.constant = true}},
                                     {.op = "sub"},
                                     {.op = "sub", .swapped = true},
                                     {.factor = 2.0000002},
                                     {.factor = 0.0},
                                     {.factor = -0.0}};
  std::set<std::string> texts;
  for (const Linear& variant : variants) texts.insert(variant.text());
  CHECK(texts.size() == variants.size());
}

TEST_CASE("an input or a constant that is an output goes through a copy") {
  Graph graph;
  CHECK_REFUSED(canonical(graph), "has no output");
  const Value x = graph.input("x", i32, {4});
  graph.output("narrow", x, f16);
  graph.output("wide", x, f32);
  graph.output("one", graph.constant(1), f32);
  const Problem problem = canonical(graph).problem;
  CHECK(problem.nodes.size() == 3);
  for (int output = 1; output < 4; ++output) {
    CHECK(op_name(problem.nodes.at(problem.values[problem.tensors[output].value].producer).op) == "identity");
  }
}

TEST_CASE("shared subexpressions are visited once") {
  Graph graph;
  Value value = graph.input("x", f32, {4, 4});
  for (int count = 1; count < max_ops; ++count) value = graph.add(value, value);
  graph.output("y", graph.matmul(value, value), f32);
  CHECK(canonical(graph).problem.nodes.size() == max_ops);
}

// The graph of `seed`, as written by an author whose habits come from `style`.
Graph random_graph(unsigned seed, unsigned style) {
  constexpr int inputs = 4;
  constexpr int count = 14;
  constexpr const char* ops[] = {"add", "mul", "max", "sub", "relu", "matmul"};
  struct Part {
    std::string_view op;
    int a, b;
  };
  std::mt19937 random(seed);
  std::mt19937 habit(style);
  std::vector<Part> parts(inputs);
  while (parts.size() < count) {
    const auto earlier = [&] { return static_cast<int>(random() % parts.size()); };
    parts.push_back({ops[random() % std::size(ops)], earlier(), earlier()});
  }
  const std::set<int> outputs{count - 1, count - 2, static_cast<int>(random() % count)};

  Graph graph;
  const Size side = "side" + std::to_string(style);
  std::vector<std::optional<Value>> values(count);
  while (std::count(values.begin(), values.end(), std::nullopt) != 0) {
    const int index = static_cast<int>(habit() % count);
    const auto& [op, a, b] = parts[index];
    if (values[index] || (index >= inputs && (!values[a] || !values[b]))) continue;
    const std::string name = std::to_string(habit());
    if (index < inputs) {
      values[index] = graph.input(name, f16, {side, side});
    } else if (op == "relu" || op == "matmul") {
      values[index] = op == "relu" ? graph.relu(*values[a]) : graph.matmul(*values[a], *values[b]);
    } else {
      const bool swap = op != "sub" && habit() % 2 == 0;
      values[index] = graph.pointwise(op, {*values[swap ? b : a], *values[swap ? a : b]});
    }
    if (habit() % 4 == 0) graph.gelu(*values[index]);
    if (outputs.contains(index)) graph.output("out" + name, *values[index], f32);
  }
  return graph;
}

TEST_CASE("a random graph is one problem however it is written, and after a trip through JSON") {
  std::set<std::string> texts;
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    const Graph graph = random_graph(seed, 0);
    const std::string text = text_of(graph);
    CHECK(text_of(random_graph(seed, seed + 1)) == text);
    CHECK(text_of(Graph::from_json(graph.to_json())) == text);
    texts.insert(text);
  }
  CHECK(texts.size() == 100);
}

}  // namespace
}  // namespace kiln
