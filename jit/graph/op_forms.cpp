// Reads the attributes of each op in a graph file.
#include "jit/graph/op_forms.h"

#include "jit/graph/ops.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using Results = std::vector<Value>;

std::optional<Value> named_value(const OpEntry& op, std::string_view key) {
  const auto name = op.field.find(key);
  return name ? std::optional(op.lookup(*name)) : std::nullopt;
}

Results read_pointwise(Graph& graph, const OpEntry& op) {
  return {graph.pointwise(op.field.at("op").string(), op.in)};
}

Results read_matmul(Graph& graph, const OpEntry& op) { return {graph.matmul(op.in[0], op.in[1])}; }

Results read_grouped_matmul(Graph& graph, const OpEntry& op) {
  return {graph.grouped_matmul(op.in[0], op.in[1], op.in[2], named_value(op, "bias"))};
}

Results read_dequantize(Graph& graph, const OpEntry& op) {
  const auto extents = op.field.find("block"), name = op.field.find("layout");
  const auto block = extents ? extents->integers() : std::vector<std::int64_t>();
  const auto layout = static_cast<ScaleLayout>(name ? name->choice({"linear", "swizzled"}) : 0);
  return {graph.dequantize(op.in[0], op.in[1], block, layout)};
}

Results read_quantize(Graph& graph, const OpEntry& op) {
  const auto dtype_of = [&](QuantizeOp::Output result, std::string_view key) {
    if (const auto field = op.field.find(key)) return field->dtype();
    if (const auto stored = op.stored_dtype(result)) return *stored;
    op.field.refuse("needs {}, as no output stores that result", quote(key));
  };
  const std::vector<std::int64_t> block = op.field.at("block").integers();
  const DType dtype = dtype_of(QuantizeOp::data, "dtype");
  const Quantized result =
      graph.quantize(op.in[0], block, dtype, dtype_of(QuantizeOp::scales, "scale_dtype"));
  return {result.data, result.scales};
}

Results read_cast(Graph& graph, const OpEntry& op) {
  return {graph.cast(op.in[0], op.field.at("dtype").dtype())};
}

Results read_call(Graph& graph, const OpEntry& op) {
  const JsonField name = op.field.at("function");
  if (op.functions.empty()) name.refuse("the graph has no \"functions\"");
  std::vector<std::string_view> names;
  names.reserve(op.functions.size());
  for (const DeviceFunction& function : op.functions) names.push_back(function.name);
  return {graph.call(op.functions[name.choice(names)], op.in)};
}

Results read_reduce(Graph& graph, const OpEntry& op) {
  const auto kind = static_cast<Reduction>(op.field.at("kind").choice(reduction_names()));
  std::vector<int> axes;
  if (const auto field = op.field.find("axes")) {
    for (const JsonField& axis : field->items()) axes.push_back(axis.small_integer());
    if (axes.empty()) field->refuse("the list is empty; leave it out to reduce over all axes");
  }
  return {graph.reduce(op.in[0], kind, axes)};
}

bool read_lse_base2(const OpEntry& op) {
  const auto base = op.field.find("lse_base");
  if (!base || (base->is_string() && base->string() == "e")) return false;
  if (!base->is_number() || base->number() != 2) base->refuse_type("\"e\" or 2");
  return true;
}

AttentionOptions read_attention_options(const OpEntry& op) {
  AttentionOptions options{.lse_base2 = read_lse_base2(op)};
  if (const auto causal = op.field.find("causal")) {
    options.causal = static_cast<Causal>(causal->choice({"none", "top_left", "bottom_right"}));
  }
  if (const auto window = op.field.find("window")) {
    const std::vector<std::int64_t> sides = window->integers();
    if (sides.size() != 2) window->refuse("expected [left, right], where -1 is unbounded");
    options.window_left = sides[0];
    options.window_right = sides[1];
  }
  if (const auto scale = op.field.find("scale")) options.scale = scale->number();
  if (const auto softcap = op.field.find("softcap")) options.softcap = softcap->number();
  for (std::size_t side = 0; side < attention_side_inputs.size(); ++side) {
    options.*attention_side_inputs[side] =
        named_value(op, attention_input_names[AttentionOp::cu_seqlens_q + side]);
  }
  return options;
}

Results read_sdpa(Graph& graph, const OpEntry& op) {
  const AttentionResult result = graph.sdpa(op.in[0], op.in[1], op.in[2], read_attention_options(op));
  return {result.o, result.lse, result.probability_amax};
}

Results read_sdpa_backward(Graph& graph, const OpEntry& op) {
  const AttentionOptions options = read_attention_options(op);
  const AttentionGradients result = graph.sdpa_backward(op.in[0], op.in[1], op.in[2], op.in[3], op.in[4],
                                                        op.in[5], options, op.field.flag("deterministic"));
  return {result.dq, result.dk, result.dv, result.dsinks};
}

Results read_sdpa_merge(Graph& graph, const OpEntry& op) {
  const MergedAttention result =
      graph.sdpa_merge({op.in[0], op.in[1]}, {op.in[2], op.in[3]}, read_lse_base2(op));
  return {result.o, result.lse};
}

std::vector<OpForm> all_op_forms() {
  std::vector<std::string_view> attention{"causal", "window", "scale", "softcap", "lse_base"};
  attention.insert(attention.end(), attention_input_names.begin() + AttentionOp::cu_seqlens_q,
                   attention_input_names.end());
  std::vector<std::string_view> backward = attention;
  backward.emplace_back("deterministic");
  std::vector<OpForm> forms{
      {"matmul", 2, "a and b", {}, read_matmul},
      {"grouped_matmul", 3, "a, b and offsets", {"bias"}, read_grouped_matmul},
      {"dequantize", 2, "data and scales", {"block", "layout"}, read_dequantize},
      {"quantize", 1, "one operand", {"block", "dtype", "scale_dtype"}, read_quantize},
      {"cast", 1, "one operand", {"dtype"}, read_cast},
      {"call", 0, "", {"function"}, read_call},
      {"reduce", 1, "one operand", {"kind", "axes"}, read_reduce},
      {"sdpa", 3, "q, k and v", attention, read_sdpa},
      {"sdpa_backward", 6, "q, k, v, o, do and lse", backward, read_sdpa_backward},
      {"sdpa_merge", 4, "o_a, lse_a, o_b and lse_b", {"lse_base"}, read_sdpa_merge},
  };
  for (const std::string_view name : pointwise_names()) forms.push_back({name, 0, "", {}, read_pointwise});
  return forms;
}

}  // namespace

const OpForm& op_form(const JsonField& name) {
  static const std::vector<OpForm> forms = all_op_forms();
  std::vector<std::string_view> names;
  names.reserve(forms.size());
  for (const OpForm& form : forms) names.push_back(form.name);
  return forms[name.choice(names)];
}

}  // namespace kiln
