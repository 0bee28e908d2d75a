// The graphs that the tests of constraints rank and run.
#pragma once

#include "kiln/graph.h"

namespace kiln::test {

// y[m, 1024] = x[m, 2048] * w + bias, in f32, which shows any change in the order of a sum.
inline Graph projection(const Constraints& constraints, DType dtype = DType::bf16) {
  Graph graph("projection");
  Value x = graph.input("x", dtype, {"m", 2048});
  Value w = graph.input("w", dtype, {2048, 1024}, {1, 2048});
  if (dtype == DType::e4m3) {
    x = graph.dequantize(x, graph.input("x_scale", DType::f32, {"m", 16}), {1, 128});
    w = graph.dequantize(w, graph.input("w_scale", DType::f32, {16, 8}), {128, 128});
  }
  const Value bias = graph.input("bias", DType::f32, {1024});
  graph.output("y", graph.add(graph.matmul(x, w), bias), DType::f32);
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

// The forward and the backward pass of causal attention over 2 sequences of 300.
inline Graph attention_gradients(const Constraints& constraints) {
  Graph graph("attention's gradients");
  const auto input = [&](const char* name) { return graph.input(name, DType::bf16, {2, 300, 4, 64}); };
  const Value q = input("q"), k = input("k"), v = input("v");
  const AttentionOptions causal{.causal = Causal::top_left};
  const AttentionResult forward = graph.sdpa(q, k, v, causal);
  const AttentionGradients gradients =
      graph.sdpa_backward(q, k, v, forward.o, input("d_o"), forward.lse, causal);
  graph.output("dq", gradients.dq, DType::bf16);
  graph.output("dk", gradients.dk, DType::bf16);
  graph.output("dv", gradients.dv, DType::bf16);
  graph.set_constraints(constraints);
  return graph;
}

}  // namespace kiln::test
