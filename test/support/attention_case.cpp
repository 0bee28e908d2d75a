// Builds the graphs of attention cases.
#include "test/support/attention_case.h"

#include <algorithm>

#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {

HeadRows::HeadRows(bool packed, int outer, int inner, int heads, int size, Gaps gaps) {
  const std::int64_t head = size + gaps.head, token = heads * head + gaps.token;
  shape = {packed ? outer * inner : inner, heads, size};
  stride = {token, head, 1};
  if (packed) return;
  shape.insert(shape.begin(), outer);
  stride.insert(stride.begin(), std::max(inner, 1) * token);
}

Graph AttentionCase::graph() const {
  Graph graph(fmt::format("{} b{} q{}{} k{}{}{} page{} h{}/{} d{}/{} mask{}[{},{}]{}{}{}", dtype_name(dtype),
                          batch, queries, packed_q ? " packed" : "", keys, packed_kv ? " packed" : "",
                          lengths ? " lengths" : "", page_size, heads, kv_heads, qk_size, v_size,
                          static_cast<int>(options.causal), options.window_left, options.window_right,
                          qv ? " qv" : "", fp8_cache ? " FP8 cache" : "", scores.describe()));
  const DType cache = fp8_cache ? DType::e4m3 : dtype;
  const HeadRows::Gaps gaps{head_gap, token_gap};
  const bool paged = page_size > 0;
  const int outer = paged ? pages : batch, inner = paged ? page_size : keys;
  const Value q = HeadRows(packed_q, batch, queries, heads, qk_size, gaps).declare(graph, "q", dtype);
  const Value k = HeadRows(packed_kv, outer, inner, kv_heads, qk_size, gaps).declare(graph, "k", cache);
  const Value v = HeadRows(packed_kv, outer, inner, kv_heads, v_size, gaps).declare(graph, "v", cache);

  AttentionOptions all = options;
  if (packed_q) all.cu_seqlens_q = graph.input("cu_q", DType::i32, {batch + 1});
  if (packed_kv) all.cu_seqlens_kv = graph.input("cu_kv", DType::i32, {batch + 1});
  if (lengths || paged) all.seqlens_kv = graph.input("lengths", DType::i32, {batch});
  if (paged) all.page_table = graph.input("table", DType::i32, {batch, ceil_div(keys, page_size)});
  if (sinks) all.sinks = graph.input("sinks", DType::f32, {heads});
  if (qv) all.qv = HeadRows(packed_q, batch, queries, heads, v_size, gaps).declare(graph, "qv", dtype);
  const std::vector<Size> scales = scales_by_head ? std::vector<Size>{batch, kv_heads} : std::vector<Size>{1};
  if (dtype == DType::e4m3) all.q_scale = graph.input("q_scale", DType::f32, scales);
  if (cache == DType::e4m3) {
    all.k_scale = graph.input("k_scale", DType::f32, scales);
    all.v_scale = graph.input("v_scale", DType::f32, scales);
  }
  scores.add_to(graph, all, {batch, heads, queries, keys});
  const AttentionResult attention = graph.sdpa(q, k, v, all);
  graph.output("o", attention.o, result, {HeadRows(packed_q, batch, queries, heads, v_size, gaps).stride});
  if (lse) graph.output("lse", attention.lse, DType::f32);
  if (amax) graph.output("amax", attention.probability_amax, DType::f32);
  if (o_amax) graph.output("o_amax", graph.reduce(attention.o, Reduction::amax), DType::f32);
  return graph;
}

std::vector<AttentionCase> varied_attention_cases() {
  using enum Causal;
  return {
      {.batch = 2, .queries = 70, .keys = 135, .options = {.causal = bottom_right}},
      {.dtype = DType::f16, .queries = 5, .keys = 66, .qk_size = 40, .v_size = 200},
      {.queries = 135,
       .keys = 70,
       .heads = 2,
       .sinks = true,
       .options = {.causal = bottom_right, .window_left = 9, .softcap = 2, .lse_base2 = true}},
      {.result = DType::bf16,
       .batch = 3,
       .queries = 9,
       .keys = 80,
       .heads = 4,
       .kv_heads = 2,
       .lengths = true,
       .options = {.window_left = 20, .window_right = 3}},
      {.dtype = DType::f16,
       .batch = 5,
       .queries = 20,
       .keys = 30,
       .heads = 2,
       .packed_q = true,
       .packed_kv = true,
       .lengths = true,
       .options = {.causal = top_left, .scale = 3}},
      {.batch = 4,
       .queries = 3,
       .keys = 100,
       .heads = 2,
       .packed_q = true,
       .page_size = 16,
       .pages = 40,
       .options = {.causal = bottom_right}},
      {.batch = 2, .keys = 600, .v_size = 64, .page_size = 1, .pages = 5},
      {.dtype = DType::e4m3,
       .result = DType::f16,
       .queries = 66,
       .keys = 66,
       .qk_size = 32,
       .options = {.causal = top_left}},
      {.dtype = DType::e4m3, .queries = 30, .keys = 90, .options = {.scale = 4}},
  };
}

std::vector<AttentionCase> extended_attention_cases() {
  using enum Causal;
  using S = ScoreCase;
  return {
      {.batch = 2,
       .queries = 70,
       .keys = 135,
       .heads = 2,
       .options = {.softcap = 3},
       .scores = {.starts = true, .bias = S::of_each_score, .function = S::curved}},
      {.batch = 2,
       .queries = 300,
       .keys = 420,
       .options = {.causal = bottom_right},
       .scores = {.mask = S::chunks, .dropout = 0.3}},
      {.dtype = DType::f16,
       .batch = 3,
       .queries = 9,
       .keys = 300,
       .heads = 5,
       .lengths = true,
       .scores = {.used_queries = true, .mask = S::stripes_by_head, .function = S::alibi, .dropout = 0.1}},
      // Its rows are aligned, so Hopper's kernel stages it.
      {.batch = 2,
       .queries = 140,
       .keys = 296,
       .heads = 4,
       .kv_heads = 2,
       .scores = {.bias = S::of_each_score}},
      {.batch = 2, .queries = 40, .keys = 90, .scores = {.bias = S::of_each_key, .mask = S::matrix}},
      {.batch = 4,
       .queries = 50,
       .keys = 100,
       .heads = 2,
       .packed_q = true,
       .packed_kv = true,
       .lengths = true,
       .scores = {.used_queries = true, .starts = true, .mask = S::prefix}},
      {.batch = 3,
       .queries = 2,
       .keys = 200,
       .page_size = 16,
       .pages = 40,
       .options = {.causal = bottom_right, .window_left = 50},
       .scores = {.starts = true}},
      {.dtype = DType::e4m3,
       .batch = 2,
       .queries = 20,
       .keys = 70,
       .heads = 4,
       .kv_heads = 2,
       .scales_by_head = true},
      {.batch = 2,
       .queries = 3,
       .keys = 150,
       .heads = 4,
       .kv_heads = 2,
       .qk_size = 48,
       .v_size = 80,
       .lengths = true,
       .fp8_cache = true,
       .scales_by_head = true},
      {.batch = 2,
       .keys = 100,
       .heads = 16,
       .qk_size = 64,
       .v_size = 512,
       .page_size = 16,
       .pages = 20,
       .amax = false,
       .qv = true},
      {.dtype = DType::f16,
       .result = DType::f16,
       .queries = 7,
       .keys = 70,
       .heads = 6,
       .qk_size = 576,
       .v_size = 512,
       .options = {.causal = bottom_right},
       .amax = false},
  };
}

}  // namespace kiln
