// Pointwise ops, casts, reductions and views against plain f32 code.
#include <algorithm>
#include <cmath>

#include "test/jit/reference/plain.h"

namespace kiln {
namespace {

// As far off as tanh.approx may be.
float rough_tanh(float x) { return std::tanh(x) * (1 - 0x1p-11F); }
float rough_exp(float x) { return std::exp2(x * 1.44269504F); }

struct PlainOp {
  const char* name;
  int operands;
  float (*function)(float x, float y);
};

constexpr PlainOp plain_ops[] = {
    {"add", 2, [](float x, float y) { return x + y; }},
    {"sub", 2, [](float x, float y) { return x - y; }},
    {"mul", 2, [](float x, float y) { return x * y; }},
    {"div", 2, [](float x, float y) { return x * (1 / y); }},
    {"max", 2, [](float x, float y) { return std::max(x, y); }},
    {"min", 2, [](float x, float y) { return std::min(x, y); }},
    {"eq", 2, [](float x, float y) -> float { return x == y; }},
    {"ne", 2, [](float x, float y) -> float { return x != y; }},
    {"lt", 2, [](float x, float y) -> float { return x < y; }},
    {"le", 2, [](float x, float y) -> float { return x <= y; }},
    {"gt", 2, [](float x, float y) -> float { return x > y; }},
    {"ge", 2, [](float x, float y) -> float { return x >= y; }},
    {"and", 2, [](float x, float y) -> float { return x != 0 && y != 0; }},
    {"or", 2, [](float x, float y) -> float { return x != 0 || y != 0; }},
    {"select", 3, [](float x, float y) { return x != 0 ? y : x; }},
    {"relu", 1, [](float x, float) { return std::max(x, 0.0F); }},
    {"gelu", 1, [](float x, float) { return x / 2 * (1 + std::erf(x / std::sqrt(2.0F)) + 1e-6F); }},
    {"gelu_tanh", 1,
     [](float x, float) { return x / 2 * (1 + rough_tanh(x * (0.79788456F + 0.03567741F * x * x))); }},
    {"silu", 1, [](float x, float) { return x * (1 / (1 + rough_exp(-x))); }},
    {"sigmoid", 1, [](float x, float) { return 1 / (1 + rough_exp(-x)); }},
    {"tanh", 1, [](float x, float) { return rough_tanh(x); }},
    {"exp", 1, [](float x, float) { return rough_exp(x); }},
    {"log", 1, [](float x, float) { return std::log2(x) * 0.69314718F; }},
    {"sqrt", 1, [](float x, float) { return std::sqrt(x); }},
    {"rsqrt", 1, [](float x, float) { return 1 / std::sqrt(x); }},
    {"abs", 1, [](float x, float) { return std::abs(x); }},
    {"neg", 1, [](float x, float) { return -x; }},
    {"sin", 1, [](float x, float) { return std::sin(x); }},
    {"cos", 1, [](float x, float) { return std::cos(x); }},
    {"floor", 1, [](float x, float) { return std::floor(x); }},
    {"not", 1, [](float x, float) -> float { return x == 0; }},
    {"identity", 1, [](float x, float) { return x; }},
};
// All but floor_div, which takes only integers.
static_assert(std::size(plain_ops) == static_cast<int>(PointwiseKind::identity));

TEST_CASE("each pointwise op passes in plain f32, on small and large operands, and fails when 0.2% off") {
  constexpr int rows = 40, columns = 50;
  for (const PlainOp& op : plain_ops) {
    for (const float gain : {1.1F, 70.3F}) {
      CAPTURE(std::string(op.name));
      CAPTURE(gain);
      Graph graph;
      std::vector operands{graph.mul(graph.input("x", DType::f32, {rows, 1}), graph.constant(gain)),
                           graph.input("y", DType::bf16, {columns})};
      operands[0] = graph.add(operands[0], operands[1]);
      operands.push_back(operands[0]);
      graph.output("z", graph.pointwise(op.name, std::span<const Value>(operands).first(op.operands)),
                   DType::f32);
      CpuTrial trial(graph);
      const Numbers ys = trial.get("y");
      Numbers z;
      for (const double x : trial.get("x")) {
        for (const double y : ys)
          z.push_back(op.function(static_cast<float>(x) * gain + static_cast<float>(y), y));
      }
      check_passes(trial.judge("z", z));
      for (double& number : z) number = number == 0 ? 0.002 : number * 1.002;
      CHECK_FALSE(trial.judge("z", z).passed);
    }
  }
}

TEST_CASE("max, min and relu pass a NaN on") {
  Graph graph;
  const Value x = graph.input("x", DType::f32, {2}), y = graph.input("y", DType::f32, {2});
  graph.output("max", graph.pointwise("max", {x, y}), DType::f32);
  graph.output("min", graph.pointwise("min", {x, y}), DType::f32);
  graph.output("relu", graph.relu(x), DType::f32);
  CpuTrial trial(graph, {.inputs = {{"x", {NAN, -1}}, {"y", {1, NAN}}}});
  check_close(trial.expected(0), {NAN, NAN});
  check_close(trial.expected(1), {NAN, NAN});
  check_close(trial.expected(2), {NAN, 0});
}

TEST_CASE("a cast rounds and saturates, and an op that reads an output sees it unrounded") {
  Graph graph;
  const Value x = graph.input("x", DType::f32, {3});
  graph.output("narrow", x, DType::e4m3);
  graph.output("same", graph.pointwise("identity", {x}), DType::f32);
  graph.output("cast", graph.cast(x, DType::e4m3), DType::f32);
  CpuTrial trial(graph, {.inputs = {{"x", {17, 19, -500}}}});
  check_close(trial.expected(1), {17, 19, -500});
  check_close(trial.expected(2), {16, 20, -448});
}

TEST_CASE("where an operand's error reaches a pole, any result passes") {
  Graph graph;
  const Value x = graph.input("x", DType::f32, {2});
  const Value near_zero = graph.sub(graph.mul(x, graph.constant(3)), graph.constant(3));
  graph.output("y", graph.pointwise("log", {near_zero}), DType::f32);
  CpuTrial trial(graph, {.inputs = {{"x", {1, 2}}}});
  check_passes(trial.judge("y", {NAN, std::log(3)}));
  CHECK_FALSE(trial.judge("y", {-INFINITY, NAN}).passed);
}

TEST_CASE("reductions drop their axes, over one pass or several") {
  constexpr int outer = 70, kept = 3, inner = 90;
  Graph graph;
  const Value input = graph.input("x", DType::bf16, {outer, kept, inner});
  graph.output("sum", graph.reduce(input, Reduction::sum, {0, 2}), DType::f32);
  graph.output("max", graph.reduce(input, Reduction::max, {0, 2}), DType::f32);
  graph.output("amax", graph.reduce(input, Reduction::amax), DType::f32);
  CpuTrial trial(graph);
  const Numbers x = trial.get("x");
  Numbers exact(kept), sum(kept), max(kept, -INFINITY), amax(1);
  for (std::size_t i = 0; i < x.size(); ++i) {
    const std::size_t j = i / inner % kept;
    exact[j] += x[i];
    sum[j] = static_cast<float>(sum[j] + x[i]);
    max[j] = std::max(max[j], x[i]);
    amax[0] = std::max(amax[0], std::abs(x[i]));
  }
  check_close(trial.expected(0), exact);
  check_close(trial.expected(1), max);
  check_close(trial.expected(2), amax);
  trial.put("max", max);
  trial.put("amax", amax);
  check_passes(trial.judge("sum", sum));
  sum[1] += 0.25;
  CHECK_FALSE(trial.judge("sum", sum).passed);
}

TEST_CASE("over no elements, max is -inf and the other reductions are 0") {
  Graph graph;
  const Value x = graph.input("x", DType::f32, {"n"});
  graph.output("sum", graph.reduce(x, Reduction::sum), DType::f32);
  graph.output("max", graph.reduce(x, Reduction::max), DType::f32);
  graph.output("amax", graph.reduce(x, Reduction::amax), DType::f32);
  CpuTrial trial(graph, {}, {{"n", 0}});
  check_close(trial.expected(0), {0});
  check_close(trial.expected(1), {-INFINITY});
  check_close(trial.expected(2), {0});
}

TEST_CASE("views move elements, and a gather past its axis gives NaN") {
  Graph graph;
  const Value x = graph.input("x", DType::f16, {2, 4});
  const Value joined = graph.concat({graph.slice(x, 1, 1, 4, 2), graph.slice(x, 1, 0, 1)}, 1);
  graph.output("joined", graph.transpose(joined, {1, 0}), DType::f32);
  graph.output("gathered", graph.gather(x, graph.input("indices", DType::i32, {2}), 1), DType::f32);
  CpuTrial trial(graph, {.inputs = {{"x", {0, 1, 2, 3, 4, 5, 6, 7}}, {"indices", {2, 4}}}});
  check_close(trial.expected(0), {1, 5, 3, 7, 0, 4});
  check_close(trial.expected(1), {2, NAN, 6, NAN});
}

TEST_CASE("floor_div rounds down, and gives 0 for a divisor of 0") {
  Graph graph;
  const Value a = graph.input("a", DType::i32, {7}), b = graph.input("b", DType::i32, {7});
  graph.output("q", graph.pointwise("floor_div", {a, b}), DType::i32);
  CpuTrial trial(graph, {.inputs = {{"a", {7, -7, 7, -8, 5, 2147483647, -2147483648.0}},
                                    {"b", {2, 2, -2, 2, 0, 3, -1}}}});
  CHECK(trial.judge("q", {3, -4, -4, -4, 0, 715827882, -2147483648.0}).passed);
  CHECK_FALSE(trial.judge("q", {3, -3, -4, -4, 0, 715827882, -2147483648.0}).passed);
}

}  // namespace
}  // namespace kiln
