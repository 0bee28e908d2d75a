// The graphs of attention.
#include "api/standard/attention.h"

namespace kiln::standard {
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

// The small tensors are read an element at a time, so one plan serves them at every address.
Form by_element(DType dtype, int unit_axis = 0) { return {dtype, unit_axis, dtype_bits(dtype) / 8}; }

}  // namespace

Graph Attention::graph() const {
  Graph result("attention");
  const Value queries = declare_input(result, "q", q, query_shape(packed_queries, heads, qk_size));
  const Value keys = declare_input(result, "k", k, key_shape(*this, qk_size));
  const Value values = declare_input(result, "v", v, key_shape(*this, v_size));

  AttentionOptions options{causal, window_left, window_right, scale, softcap, lse_base2};
  const auto vector = [&](std::string_view name, DType dtype, const Size& length) {
    return declare_input(result, name, by_element(dtype), {length});
  };
  if (packed_queries) options.cu_seqlens_q = vector("cu_seqlens_q", DType::i32, "bounds");
  if (packed_keys) options.cu_seqlens_kv = vector("cu_seqlens_kv", DType::i32, "bounds");
  if (key_lengths) options.seqlens_kv = vector("seqlens_kv", DType::i32, "batch");
  if (page_size) {
    options.page_table =
        declare_input(result, "page_table", by_element(DType::i32, 1), {"batch", "max_pages"});
  }
  if (sinks) options.sinks = vector("sinks", *sinks, heads);
  if (q_scale) options.q_scale = vector("q_scale", DType::f32, 1);
  if (k_scale) options.k_scale = vector("k_scale", DType::f32, 1);
  if (v_scale) options.v_scale = vector("v_scale", DType::f32, 1);

  const AttentionResult attended = result.sdpa(queries, keys, values, options);
  declare_output(result, "out", attended.o, o, query_shape(packed_queries, heads, v_size));
  if (lse) result.output("lse", attended.lse, DType::f32);
  if (amax) {
    result.output("o_amax", result.reduce(attended.o, Reduction::amax), DType::f32);
    result.output("probability_amax", attended.probability_amax, DType::f32);
  }
  return result;
}

Graph MergeAttention::graph() const {
  Graph result("merge_attention");
  const Sizes shape = query_shape(packed, heads, size);
  const Sizes lse_shape = packed ? Sizes{heads, "tokens"} : Sizes{"batch", heads, "queries"};
  const auto part = [&](std::string_view o_name, const Form& form, std::string_view lse_name) {
    return MergedAttention{declare_input(result, o_name, form, shape),
                           result.input(lse_name, DType::f32, lse_shape, {}, {.align = sizeof(float)})};
  };
  const MergedAttention a = part("o_a", o_a, "lse_a");
  const MergedAttention b = part("o_b", o_b, "lse_b");
  const MergedAttention merged = result.sdpa_merge(a, b, lse_base2);
  declare_output(result, "out", merged.o, o, shape);
  result.output("lse", merged.lse, DType::f32);
  return result;
}

}  // namespace kiln::standard
