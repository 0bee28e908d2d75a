// The graph that tests of launches and sessions run.
#pragma once

#include <string_view>

#include "kiln/graph.h"

namespace kiln {

// y[m, n] = activation(x[m, k] * w + bias) in bf16, where w is laid out as [n, k].
struct Linear {
  std::int64_t n = 256;
  std::int64_t k = 128;
  std::string_view activation = "relu";  // empty: none
  bool constant_weights = false;

  Graph graph() const {
    Graph graph("linear");
    const Value x = graph.input("x", DType::bf16, {"m", k});
    const Value w = graph.input("w", DType::bf16, {k, n}, {1, k}, {.constant = constant_weights});
    const Value bias = graph.input("bias", DType::bf16, {n});
    const Value sum = graph.add(graph.matmul(x, w), bias);
    graph.output("y", activation.empty() ? sum : graph.pointwise(activation, {sum}), DType::bf16);
    return graph;
  }
};

}  // namespace kiln
