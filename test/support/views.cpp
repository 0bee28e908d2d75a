// Graphs with views.
#include "test/support/views.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "jit/graph/graph_def.h"
#include "jit/support/format.h"

namespace kiln::test {
namespace {

class RandomViews {
 public:
  explicit RandomViews(unsigned seed) : graph(fmt::format("views {}", seed)), random_(seed) {
    std::vector<Size> shape{pick<Size>({"m", 6, 1}), pick<Size>({4, 6, 12}), pick<Size>({8, 16, 24, 3})};
    const bool is_symbolic = std::holds_alternative<std::string>(shape[0].value);
    Value x = input(pick({DType::bf16, DType::bf16, DType::f32, DType::i32, DType::boolean}), shape);
    for (int step = 2 + below(4); step > 0; --step) {
      x = next(x);
      if (step > 1 && below(6) == 0) output(x);
    }
    output(x);
    if (is_symbolic) graph.set_dims("m", {pick({1, 5, 40})});
  }

  Graph graph;

 private:
  int below(std::size_t count) { return static_cast<int>(random_() % count); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  const ValueDef& def(Value x) const {
    return GraphAccess::def(graph).values[GraphAccess::id(GraphAccess::def(graph), x)];
  }

  // Row-major, or with the last two axes exchanged in memory.
  Value input(DType dtype, std::vector<Size> shape) {
    const bool flips = shape.size() > 1 && below(4) == 0;
    if (flips) std::swap(shape.back(), shape.end()[-2]);
    const Value x = graph.input(fmt::format("x{}", tensors_++), dtype, shape, {},
                                {.align = below(4) == 0 ? dtype_bits(dtype) / 8 : 0});
    std::vector<int> axes = all_axes(x);
    if (flips) std::swap(axes.back(), axes.end()[-2]);
    return flips ? graph.transpose(x, axes) : x;
  }

  void output(Value x) {
    const DType dtype = def(x).is_integer ? DType::i32 : pick({DType::f32, DType::bf16});
    graph.output(fmt::format("y{}", tensors_++), x, dtype, {.align = dtype_bits(dtype) / 8});
  }

  std::vector<int> all_axes(Value x) const {
    std::vector<int> axes(def(x).shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    return axes;
  }

  Value reshape(Value x) {
    std::int64_t rest = element_count(def(x).shape).coefficient();
    std::vector<Size> shape;
    for (int axes = below(3); axes > 0 && rest > 0; --axes) {
      const std::int64_t extent = std::gcd(rest, pick({1, 2, 3, 4, 8, 12, 16}));
      shape.emplace_back(extent);
      rest /= extent;
    }
    shape.insert(shape.begin() + below(shape.size() + 1), -1);
    return graph.reshape(x, shape);
  }

  Value next(Value x) {
    const Shape shape = def(x).shape;
    const int axis = below(shape.size());
    const std::int64_t extent = shape[axis].as_constant().value_or(0),
                       last = shape.back().as_constant().value_or(0);
    std::vector<int> axes = all_axes(x);
    switch (below(9)) {
      case 0: return reshape(x);
      case 1: std::shuffle(axes.begin(), axes.end(), random_); return graph.transpose(x, axes);
      case 2:
        return extent == 0 ? reshape(x)
                           : graph.slice(x, axis, pick<int>({0, 1, 4, -8}) % extent, extent, pick({1, 1, 2}));
      case 3:
        return graph.concat({extent > 1 ? graph.slice(x, axis, 0, extent / 2) : x,
                             below(2) == 0 ? x : graph.pointwise("neg", {x})},
                            axis);
      case 4: {
        const Value indices = input(
            DType::i32, shape.size() < 4 && below(2) == 0 ? std::vector<Size>{2, 4} : std::vector<Size>{5});
        // Some then lie outside the axis.
        return graph.gather(x, below(3) == 0 ? graph.sub(indices, graph.constant(1)) : indices, axis);
      }
      case 5: return graph.mul(x, graph.constant(def(x).is_integer ? 3 : 0.5));
      case 6: return graph.sub(x, graph.reduce(x, Reduction::max, {below(2) == 0 ? -1 : axis}, true));
      default:
        if (def(x).is_integer || shape.size() < 2 || last == 0) return reshape(x);
        const TensorDef* viewed =
            input_of(GraphAccess::def(graph),
                     under_views(GraphAccess::def(graph), GraphAccess::id(GraphAccess::def(graph), x)));
        return graph.matmul(x, input(viewed != nullptr ? viewed->dtype : DType::bf16, {last, pick({8, 12})}));
    }
  }

  std::mt19937 random_;
  int tensors_ = 0;
};

}  // namespace

Graph attention_layer_graph() {
  constexpr int heads = 4, kv_heads = 2, size = 32, width = heads * size;
  Graph graph("attention layer");
  const Value x = graph.gather(graph.input("embedding", DType::bf16, {50, width}),
                               graph.input("tokens", DType::i32, {"b", "s"}, {}, {.align = 4}), 0);
  const Value weights = graph.input("qkv", DType::bf16, {(heads + 2 * kv_heads) * size, width});
  const Value projected = graph.matmul(graph.reshape(graph.mul(x, graph.constant(0.0625)), {-1, width}),
                                       graph.transpose(weights, {1, 0}));
  const Value qkv = graph.reshape(projected, {"b", "s", -1, size});

  const Value positions = graph.input("positions", DType::i32, {"s", 1}, {}, {.align = 4});
  const Value cos = graph.gather(graph.input("cos", DType::f32, {64, size}), positions, 0);
  const Value sin = graph.gather(graph.input("signed_sin", DType::f32, {64, size}), positions, 0);
  const Value qk = graph.slice(qkv, 2, 0, heads + kv_heads);
  const Value swapped =
      graph.concat({graph.slice(qk, -1, size / 2, size), graph.slice(qk, -1, 0, size / 2)}, -1);
  const Value rotated = graph.cast(graph.add(graph.mul(qk, cos), graph.mul(swapped, sin)), DType::bf16);

  const Value o =
      graph
          .sdpa(graph.slice(rotated, 2, 0, heads), graph.slice(rotated, 2, heads, heads + kv_heads),
                graph.slice(qkv, 2, -kv_heads, heads + 2 * kv_heads), {.causal = Causal::top_left})
          .o;
  const Value y = graph.matmul(graph.reshape(o, {-1, width}),
                               graph.transpose(graph.input("out", DType::bf16, {width, width}), {1, 0}));
  graph.output("y", graph.reshape(y, {"b", "s", width}), DType::bf16);
  graph.set_dims("b", {2});
  graph.set_dims("s", {19});
  return graph;
}

Graph joined_weights_graph(std::int64_t rows) {
  Graph graph("joined weights");
  const Value x = graph.input("x", DType::bf16, {"m", 136});
  std::vector<Value> weights;
  for (const int columns : {192, 64, 64})
    weights.push_back(graph.input(fmt::format("w{}", weights.size()), DType::bf16, {136, columns}, {1, 136}));
  graph.output("y", graph.matmul(x, graph.concat(weights, 1)), DType::bf16);
  graph.set_dims("m", {rows});
  return graph;
}

Graph random_view_graph(unsigned seed) { return std::move(RandomViews(seed).graph); }

}  // namespace kiln::test
