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

Value declare_over_scores(Graph& graph, const Attention& op, std::string_view name,
                          const OverScores& tensor) {
  Sizes shape{"batch", op.heads, "queries", "keys"};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (!tensor.has_axis[axis]) shape[axis] = 1;
  }
  return declare_input(graph, name, tensor.form, shape);
}

void add_functions(Graph& graph, const Attention& op, AttentionOptions& options) {
  const auto declare = [&](std::string_view name, const std::optional<OverScores>& tensor) {
    return tensor ? std::optional(declare_over_scores(graph, op, name, *tensor)) : std::nullopt;
  };
  const auto apply = [&](std::string_view name, Value a, Value b) { return graph.pointwise(name, {a, b}); };
  const auto key = [&] { return graph.score_index(ScoreIndex::key); };
  const auto diagonal = [&] {
    return graph.score_index(op.causal == Causal::top_left ? ScoreIndex::query : ScoreIndex::diagonal);
  };
  const auto require = [&](Value condition) {
    options.mask_function =
        options.mask_function ? apply("and", *options.mask_function, condition) : condition;
  };

  options.bias = declare("bias", op.bias);
  options.mask = declare("mask", op.mask);
  if (const auto slopes = declare("alibi_slopes", op.alibi_slopes)) {
    const Value distance = graph.pointwise("abs", {graph.sub(diagonal(), key())});
    options.score_function = graph.sub(graph.score(), graph.mul(*slopes, distance));
  }
  if (const auto documents = declare("query_documents", op.query_documents))
    require(apply("eq", *documents, declare("key_documents", op.key_documents).value()));
  if (const auto prefix = declare("prefix_lengths", op.prefix_lengths)) {
    options.causal = Causal::none;
    require(apply("or", apply("le", key(), diagonal()), apply("lt", key(), *prefix)));
  }
  if (op.chunk > 0) {
    const Value chunk = graph.constant(static_cast<double>(op.chunk));
    require(apply("eq", apply("floor_div", key(), chunk), apply("floor_div", diagonal(), chunk)));
  }
}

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
  const auto scale = [&](std::string_view name) {
    if (!op.scales_by_head) return vector(name, DType::f32, 1);
    return declare_input(graph, name, by_element(DType::f32, Form::no_axis), {"batch", op.kv_heads});
  };
  if (op.q_scale) options.q_scale = scale("q_scale");
  if (op.k_scale) options.k_scale = scale("k_scale");
  if (op.v_scale) options.v_scale = scale("v_scale");
  if (op.query_lengths) options.seqlens_q = vector("seqlens_q", DType::i32, "batch");
  if (op.key_starts) options.kv_starts = vector("kv_starts", DType::i32, "batch");
  if (op.qv)
    options.qv = declare_input(graph, "qv", *op.qv, query_shape(op.packed_queries, op.heads, op.v_size));
  options.dropout = op.dropout;
  if (op.dropout != 0) options.seed = vector("seed", DType::i32, 2);
  add_functions(graph, op, options);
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
  if (dbias) result.output("dbias", gradients.dbias.value(), forward.bias.value().form.dtype);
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
