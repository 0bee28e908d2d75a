// The graphs of attention.
#include "api/ops/attention.h"

namespace kiln::ops {
namespace {

using Sizes = std::vector<Size>;

Sizes query_shape(bool packed, std::int64_t heads, std::int64_t size) {
  return packed ? Sizes{"tokens", heads, size} : Sizes{"batch", "queries", heads, size};
}

Sizes key_shape(const Attention& op, std::int64_t size) {
  if (op.packed_keys) return {"key_tokens", op.kv_heads, size};
  if (op.page_size) return {"pages", *op.page_size, op.kv_heads, size};
  return {"batch", "keys", op.kv_heads, size};
}

Sizes lse_shape(bool packed, std::int64_t heads) {
  return packed ? Sizes{heads, "tokens"} : Sizes{"batch", heads, "queries"};
}

struct Inputs {
  Value q, k, v;
  AttentionOptions options;
};

Inputs declare_inputs(Graph& graph, const Attention& op) {
  const Value q = declare_input(graph, "q", op.q, query_shape(op.packed_queries, op.heads, op.qk_size));
  const Value k = declare_input(graph, "k", op.k, key_shape(op, op.qk_size));
  const Value v = declare_input(graph, "v", op.v, key_shape(op, op.v_size));

  AttentionOptions options{op.causal, op.window_left, op.window_right, op.scale, op.softcap, op.lse_base2};
  const auto vector = [&](std::string_view name, DType dtype, const Size& length) {
    return declare_input(graph, name, by_element(dtype), {length});
  };
  if (op.packed_queries) options.cu_seqlens_q = vector("cu_seqlens_q", DType::i32, "bounds");
  if (op.packed_keys) options.cu_seqlens_kv = vector("cu_seqlens_kv", DType::i32, "bounds");
  if (op.key_lengths) options.seqlens_kv = vector("seqlens_kv", DType::i32, "batch");
  if (op.page_size) {
    options.page_table =
        declare_input(graph, "page_table", by_element(DType::i32, 1), {"batch", "max_pages"});
  }
  if (op.sinks) options.sinks = vector("sinks", *op.sinks, op.heads);
  if (op.q_scale) options.q_scale = vector("q_scale", DType::f32, 1);
  if (op.k_scale) options.k_scale = vector("k_scale", DType::f32, 1);
  if (op.v_scale) options.v_scale = vector("v_scale", DType::f32, 1);
  return {q, k, v, options};
}

}  // namespace

Graph Attention::graph() const {
  Graph result("attention");
  const Inputs in = declare_inputs(result, *this);
  const AttentionResult attended = result.sdpa(in.q, in.k, in.v, in.options);
  declare_output(result, "out", attended.o, o, query_shape(packed_queries, heads, v_size));
  if (lse) result.output("lse", attended.lse, DType::f32);
  if (amax) {
    result.output("o_amax", result.reduce(attended.o, Reduction::amax), DType::f32);
    result.output("probability_amax", attended.probability_amax, DType::f32);
  }
  return result;
}

Graph AttentionBackward::graph() const {
  Graph result("attention_backward");
  const Inputs in = declare_inputs(result, forward);
  const Sizes shape = query_shape(forward.packed_queries, forward.heads, forward.v_size);
  const Value o = declare_input(result, "out", forward.o, shape);
  const Value d_o = declare_input(result, "d_out", forward.o, shape);
  const Value lse = result.input("lse", DType::f32, lse_shape(forward.packed_queries, forward.heads));
  const AttentionGradients gradients =
      result.sdpa_backward(in.q, in.k, in.v, o, d_o, lse, in.options, deterministic);
  result.output("dq", gradients.dq, forward.q.dtype);
  result.output("dk", gradients.dk, forward.k.dtype);
  result.output("dv", gradients.dv, forward.v.dtype);
  if (forward.sinks) result.output("dsinks", gradients.dsinks, *forward.sinks);
  return result;
}

Graph MergeAttention::graph() const {
  Graph result("merge_attention");
  const Sizes shape = query_shape(packed, heads, size);
  const auto part = [&](std::string_view o_name, const Form& form, std::string_view lse_name) {
    return MergedAttention{declare_input(result, o_name, form, shape),
                           result.input(lse_name, DType::f32, lse_shape(packed, heads))};
  };
  const MergedAttention a = part("o_a", o_a, "lse_a");
  const MergedAttention b = part("o_b", o_b, "lse_b");
  const MergedAttention merged = result.sdpa_merge(a, b, lse_base2);
  declare_output(result, "out", merged.o, o, shape);
  result.output("lse", merged.lse, DType::f32);
  return result;
}

}  // namespace kiln::ops
