// The graphs of attention. All who build them here get the same keys.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "api/ops/form.h"

namespace kiln::ops {

// A tensor of four axes that broadcasts to [batch, heads, queries, keys].
struct OverScores {
  Form form;
  std::array<bool, 4> has_axis;

  auto operator<=>(const OverScores&) const = default;
};

// Tensors bind as: q, k, v, cu_seqlens_q, cu_seqlens_kv, seqlens_kv, page_table, sinks, q_scale, k_scale,
// v_scale, seqlens_q, kv_starts, qv, seed, bias, mask, alibi_slopes, query_documents, key_documents,
// prefix_lengths; then out, lse, o_amax, probability_amax. Those that are switched off are left out. The
// batch, the lengths and the size of the pool are symbols.
struct Attention {
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t qk_size;
  std::int64_t v_size;
  Form q, k, v, o;

  bool packed_queries = false;
  bool packed_keys = false;
  bool key_lengths = false;
  std::optional<std::int64_t> page_size = {};
  std::optional<DType> sinks = {};
  bool q_scale = false, k_scale = false, v_scale = false;
  bool scales_by_head = false;  // each is [batch, kv_heads]
  bool query_lengths = false, key_starts = false;
  std::optional<Form> qv = {};
  std::optional<OverScores> bias = {}, mask = {}, alibi_slopes = {};
  // A query sees only the keys of its own document.
  std::optional<OverScores> query_documents = {}, key_documents = {};
  // Every query sees so many keys, whatever the causal mask says.
  std::optional<OverScores> prefix_lengths = {};
  bool lse = false;
  bool amax = false;

  Causal causal = Causal::none;
  std::int64_t window_left = -1;
  std::int64_t window_right = -1;
  std::optional<double> scale = {};
  double softcap = 0;
  bool lse_base2 = false;
  std::int64_t chunk = 0;  // a query sees only the keys in the same run of so many as its diagonal
  double dropout = 0;

  Graph graph() const;
  auto operator<=>(const Attention&) const = default;
};

// Tensors bind as the inputs of `forward`; then out, d_out, which has the same form, and lse; then dq, dk, dv
// and, where there are any, dsinks and dbias. The lse and the gradients are row-major.
struct AttentionBackward {
  Attention forward;
  bool deterministic = false;
  bool dbias = false;

  Graph graph() const;
  auto operator<=>(const AttentionBackward&) const = default;
};

// Tensors bind as o_a, lse_a, o_b, lse_b, out, lse. Each lse is row-major f32.
struct MergeAttention {
  std::int64_t heads;
  std::int64_t size;
  bool packed;
  Form o_a, o_b, o;
  bool lse_base2 = false;

  Graph graph() const;
  auto operator<=>(const MergeAttention&) const = default;
};

}  // namespace kiln::ops
