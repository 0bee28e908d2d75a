// Graphs of attention's backward pass with every feature, from a few numbers.
#pragma once

#include <array>
#include <vector>

#include "test/support/attention_case.h"

namespace kiln {

// Its inputs are q, k, v, o, do, lse and, as needed, cu_q, cu_kv and sinks. Its outputs are dq, dk, dv and,
// with sinks or a bias, dsinks or dbias.
struct BackwardCase {
  enum Rows { q, k, v, o, d_o, dq, dk, dv, tensor_count };
  using Gaps = HeadRows::Gaps;

  DType dtype = DType::bf16;
  bool wide_results = false;  // f32, and not `dtype`
  int batch = 1;
  int queries = 1, keys = 1;  // for each sequence, or on average if packed
  int heads = 1, kv_heads = 1;
  int qk_size = 64, v_size = 64;  // the head sizes of q and of v
  bool packed = false, sinks = false, deterministic = false;
  AttentionOptions options = {};
  std::array<Gaps, tensor_count> gaps = {};
  int only_output = -1;  // -1: all
  bool lengths = false;
  ScoreCase scores = {};

  // Its name describes it.
  Graph graph() const;
};

// Small cases that between them use each feature, and cross the reference's tile edges on every axis.
std::vector<BackwardCase> varied_backward_cases();

// The same for the functions and padding.
std::vector<BackwardCase> extended_backward_cases();

}  // namespace kiln
