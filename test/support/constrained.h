// The graphs that the tests of constraints rank and run.
#pragma once

#include "kiln/graph.h"

namespace kiln::test {

// y[m, 1024] = gelu(x[m, 2048] * w + bias), in f32, which shows any change in the order of a sum.
inline Graph projection(const Constraints& constraints, DType dtype = DType::bf16) {
  Graph graph("projection");
  const Value x = graph.input("x", dtype, {"m", 2048});
  const Value product = graph.matmul(x, graph.input("w", dtype, {2048, 1024}, {1, 2048}));
  graph.output("y", graph.gelu(graph.add(product, graph.input("bias", dtype, {1024}))), DType::f32);
  graph.set_constraints(constraints);
  return graph;
}

// Causal, with 4 query heads of 128 on one key head, and a length for each sequence.
inline Graph cached_attention(const Constraints& constraints, std::int64_t window = -1) {
  Graph graph("cached attention");
  const Value q = graph.input("q", DType::bf16, {"batch", "queries", 4, 128});
  const Value k = graph.input("k", DType::bf16, {"batch", "keys", 1, 128});
  const Value v = graph.input("v", DType::bf16, {"batch", "keys", 1, 128});
  const AttentionOptions options{.causal = Causal::bottom_right,
                                 .window_left = window,
                                 .seqlens_kv = graph.input("lengths", DType::i32, {"batch"})};
  graph.output("o", graph.sdpa(q, k, v, options).o, DType::f32);
  graph.set_constraints(constraints);
  return graph;
}

}  // namespace kiln::test
