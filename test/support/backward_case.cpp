// Builds the graphs of backward cases.
#include "test/support/backward_case.h"

#include "jit/support/format.h"

namespace kiln {

Graph BackwardCase::graph() const {
  Graph graph(fmt::format("backward {} b{} q{} k{} h{}/{} d{}/{} mask{}[{},{}]{}{}{}{}{}{}",
                          dtype_name(dtype), batch, queries, keys, heads, kv_heads, qk_size, v_size,
                          static_cast<int>(options.causal), options.window_left, options.window_right,
                          packed ? " packed" : "", sinks ? " sinks" : "",
                          options.softcap != 0 ? " softcap" : "", deterministic ? " deterministic" : "",
                          lengths ? " lengths" : "", scores.describe()));
  const auto form = [&](Rows rows) {
    const bool of_keys = rows == k || rows == v || rows == dk || rows == dv;
    const int size = rows == q || rows == k || rows == dq || rows == dk ? qk_size : v_size;
    return HeadRows(packed, batch, of_keys ? keys : queries, of_keys ? kv_heads : heads, size, gaps[rows]);
  };
  std::vector<Value> in;
  for (const auto& [name, rows] : {std::pair{"q", q}, {"k", k}, {"v", v}, {"o", o}, {"do", d_o}})
    in.push_back(form(rows).declare(graph, name, dtype));
  const Value lse = packed ? graph.input("lse", DType::f32, {heads, batch * queries})
                           : graph.input("lse", DType::f32, {batch, heads, queries});

  AttentionOptions all = options;
  if (packed) {
    all.cu_seqlens_q = graph.input("cu_q", DType::i32, {batch + 1});
    all.cu_seqlens_kv = graph.input("cu_kv", DType::i32, {batch + 1});
  }
  if (sinks) all.sinks = graph.input("sinks", DType::f32, {heads});
  if (lengths) all.seqlens_kv = graph.input("lengths", DType::i32, {batch});
  scores.add_to(graph, all, {batch, heads, queries, keys});
  const AttentionGradients gradients =
      graph.sdpa_backward(in[q], in[k], in[v], in[o], in[d_o], lse, all, deterministic);
  const DType result = wide_results ? DType::f32 : dtype;
  const auto wanted = [&](int output) { return only_output == -1 || only_output == output; };
  if (wanted(0)) graph.output("dq", gradients.dq, result, {.stride = form(dq).stride});
  if (wanted(1)) graph.output("dk", gradients.dk, result, {.stride = form(dk).stride});
  if (wanted(2)) graph.output("dv", gradients.dv, result, {.stride = form(dv).stride});
  if (wanted(3) && sinks) graph.output("dsinks", gradients.dsinks, DType::f32);
  if (wanted(4) && gradients.dbias) graph.output("dbias", *gradients.dbias, result);
  return graph;
}

std::vector<BackwardCase> varied_backward_cases() {
  using enum Causal;
  return {
      {.batch = 2,
       .queries = 70,
       .keys = 135,
       .qk_size = 16,
       .v_size = 16,
       .options = {.causal = bottom_right}},
      {.dtype = DType::f16, .wide_results = true, .queries = 5, .keys = 66, .qk_size = 136, .v_size = 200},
      {.queries = 135,
       .keys = 70,
       .heads = 2,
       .qk_size = 24,
       .v_size = 8,
       .sinks = true,
       .options = {.causal = bottom_right, .window_left = 9, .softcap = 2, .lse_base2 = true}},
      {.queries = 9,
       .keys = 80,
       .heads = 4,
       .kv_heads = 2,
       .qk_size = 16,
       .v_size = 16,
       .deterministic = true,
       .options = {.window_left = 20, .window_right = 3}},
      {.dtype = DType::f16,
       .batch = 5,
       .queries = 20,
       .keys = 30,
       .heads = 2,
       .qk_size = 16,
       .v_size = 16,
       .packed = true,
       .sinks = true,
       .options = {.causal = top_left, .scale = 3},
       .gaps = {{{8, 0}, {0, 16}, {8, 8}, {0, 8}, {16, 0}, {8, 24}, {0, 0}, {0, 8}}}},
  };
}

std::vector<BackwardCase> extended_backward_cases() {
  using S = ScoreCase;
  return {
      {.dtype = DType::f16,
       .wide_results = true,
       .queries = 30,
       .keys = 20,
       .qk_size = 16,
       .v_size = 16,
       .only_output = 0,
       .scores = {.function = S::every_op}},
      {.batch = 2,
       .queries = 70,
       .keys = 135,
       .heads = 2,
       .qk_size = 16,
       .v_size = 16,
       .options = {.softcap = 3},
       .scores = {.starts = true, .bias = S::shared_by_batch, .function = S::curved, .dropout = 0.2}},
      {.batch = 3,
       .queries = 200,
       .keys = 320,
       .heads = 2,
       .qk_size = 16,
       .v_size = 16,
       .options = {.causal = Causal::bottom_right},
       .lengths = true,
       .scores = {.used_queries = true, .mask = S::stripes_by_head}},
      {.dtype = DType::f16,
       .batch = 2,
       .queries = 40,
       .keys = 90,
       .qk_size = 16,
       .v_size = 16,
       .scores = {.bias = S::of_each_score, .mask = S::documents}},
      // Its rows are aligned, so Hopper's kernel stages it.
      {.batch = 2,
       .queries = 140,
       .keys = 152,
       .heads = 4,
       .kv_heads = 2,
       .qk_size = 16,
       .v_size = 16,
       .scores = {.bias = S::of_each_score, .function = S::alibi}},
      {.batch = 4,
       .queries = 90,
       .keys = 110,
       .heads = 2,
       .qk_size = 16,
       .v_size = 16,
       .packed = true,
       .lengths = true,
       .scores = {.used_queries = true, .starts = true, .mask = S::chunks, .function = S::alibi}},
  };
}

}  // namespace kiln
