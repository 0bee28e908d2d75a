// Attention graphs with every feature, from a few numbers.
#pragma once

#include <cstdint>
#include <vector>

#include "kiln/graph.h"
#include "test/support/score_case.h"

namespace kiln {

// The sizes of q, k, v, o or a gradient: [outer, inner, heads, size], or packed [outer * inner, heads, size].
struct HeadRows {
  // In elements, after each head and after each token.
  struct Gaps {
    int head = 0, token = 0;
  };

  HeadRows(bool packed, int outer, int inner, int heads, int size, Gaps gaps);

  Value declare(Graph& graph, const char* name, DType dtype) const {
    return graph.input(name, dtype, shape, stride);
  }

  std::vector<Size> shape, stride;
};

// Its inputs are q, k, v and, as needed, cu_q, cu_kv, lengths, table, sinks, q_scale, k_scale and v_scale.
// Its outputs are o and, as wanted, lse, amax (of the probabilities) and o_amax.
struct AttentionCase {
  DType dtype = DType::bf16;
  DType result = DType::f32;
  int batch = 1;
  int queries = 1, keys = 1;  // for each sequence, or on average if packed
  int heads = 1, kv_heads = 1;
  int qk_size = 16, v_size = 16;
  bool packed_q = false, packed_kv = false, lengths = false, sinks = false;
  int page_size = 0, pages = 0;
  AttentionOptions options = {};
  bool lse = true, amax = true, o_amax = false;
  int head_gap = 0, token_gap = 0;  // in elements, in each of q, k, v and o
  bool qv = false, fp8_cache = false, scales_by_head = false;
  ScoreCase scores = {};

  // Its name describes it.
  Graph graph() const;
};

// Small cases that between them use each feature, and cross the reference's tile edges on every axis.
std::vector<AttentionCase> varied_attention_cases();

// The same for the functions, padding and the features of serving.
std::vector<AttentionCase> extended_attention_cases();

}  // namespace kiln
