// Attention, its backward pass, and the merge of two attentions.
#include <optional>
#include <utility>

#include "jit/graph/ops/attention_rules.h"
#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/scores.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

// [batch, heads, seq] for [batch, seq, heads, dim], and [heads, tokens] for [tokens, heads, dim].
Shape lse_shape(Shape rows) {
  rows.pop_back();
  std::swap(rows.end()[-1], rows.end()[-2]);
  return rows;
}

// The base of a log-sum-exp that the graph computes must be the one that its reader expects.
void check_base(const Rules& rules, ValueId lse, bool base2) {
  const auto* attention = made_by<AttentionOp>(rules.graph(), lse);
  const auto* merge = made_by<MergeOp>(rules.graph(), lse);
  if ((attention != nullptr && attention->lse_base2 != base2) ||
      (merge != nullptr && merge->lse_base2 != base2))
    rules.refuse("lse_base is {}, but an lse is computed in the other base", base2 ? "2" : "e");
}

void check_has_backward(const AttentionRules& rules) {
  using enum AttentionOp::Input;
  if (rules.has(page_table)) rules.refuse("paged keys have no backward pass; give them dense or packed");
  if (rules.has(qv)) rules.refuse("qv has no backward pass");
  if (rules.has(cu_seqlens_q) != rules.has(cu_seqlens_kv))
    rules.refuse("give both cu_seqlens_q and cu_seqlens_kv, or neither");
  if (rules.operand_dtype({rules.inputs()[q]}, attention_dtypes) == DType::e4m3)
    rules.refuse("FP8 attention has no backward pass; supported: f16, bf16");
  for (const AttentionOp::Input input : {q, v}) {
    const Shape& shape = rules.shape_of(input);
    if (shape.empty() || shape.back().as_constant().value_or(0) <= usual_head_size) continue;
    rules.refuse("the head size of {} is over {}, and has no backward pass", rules.name(input),
                 usual_head_size);
  }
}

DType backward_dtype(const Rules& rules, List<ValueId> operands) {
  constexpr DType dtypes[] = {DType::f16, DType::bf16};
  const auto dtype = rules.operand_dtype(operands, dtypes);
  if (!dtype) rules.refuse("all operands are computed, and their dtype is unclear; cast them to f16 or bf16");
  rules.check_dtype("the operands' dtype", *dtype, dtypes);
  return *dtype;
}

void check_saved(const AttentionRules& rules, ValueId o, ValueId d_o, ValueId lse) {
  const auto check_shape = [&](std::string_view role, ValueId value, const Shape& wanted) {
    if (rules.shape(value) == wanted) return;
    rules.refuse("{} ({}) must be {}", role, rules.describe(value), rules.show(wanted));
  };
  check_shape("o", o, rules.output_shape());
  check_shape("do", d_o, rules.output_shape());
  check_shape("lse", lse, lse_shape(rules.output_shape()));
  if (const TensorDef* tensor = rules.declared(lse))
    rules.check_dtype(fmt::format("lse ({})", rules.describe(lse)), tensor->dtype, {DType::f32});
}

void check_packed_strides(const Rules& rules, ValueId value) {
  const TensorDef* tensor = rules.declared(value);
  if (tensor == nullptr) return;
  const std::string fault =
      packed_stride_fault({rules.shape(value), tensor->strides, tensor->dtype}, tensor->align);
  if (!fault.empty()) rules.refuse("{}: {}", rules.describe(value), fault);
}

void allow_any_pitches(AttentionRules& rules) {
  using enum AttentionOp::Input;
  for (const AttentionOp::Input input : {saved_lse, page_table, bias, mask, mask_function}) {
    if (rules.has(input)) rules.allow_any_pitch(rules.inputs()[input]);
  }
  for (const AttentionOp::Input input : {q_scale, k_scale, v_scale}) {
    if (rules.has(input) && element_count(rules.shape_of(input)) != 1)
      rules.allow_any_pitch(rules.inputs()[input]);
  }
  for (const int node : score_nodes(rules.graph(), std::span(rules.inputs()).subspan(bias))) {
    for (const ValueId operand : rules.graph().nodes[node].inputs) rules.allow_any_pitch(operand);
  }
}

// An attribute of sdpa and of its backward pass. `key` and `write` take the AttentionOp, and `read` fills the
// options.
template <class Key, class Write, class Read>
Attribute option(std::string_view name, Key key, Write write, Read read) {
  return {name, [=](const Op& op) { return std::string(key(*attention_of(op))); },
          [=](const Op& op) { return std::string(write(*attention_of(op))); },
          [=](OpEntry& entry, const JsonField& field) { read(entry.attention, field); }};
}

void read_window(AttentionOptions& options, const JsonField& window) {
  const std::vector<std::int64_t> sides = window.integers();
  if (sides.size() != 2) window.refuse("expected [left, right], where -1 is unbounded");
  options.window_left = sides[0];
  options.window_right = sides[1];
}

Attribute lse_base() {
  const auto is_base2 = [](const Op& op) {
    const AttentionOp* attention = attention_of(op);
    return attention != nullptr ? attention->lse_base2 : std::get<MergeOp>(op).lse_base2;
  };
  return {"lse_base", [=](const Op& op) { return is_base2(op) ? "base2" : ""; },
          [=](const Op& op) { return is_base2(op) ? "2" : ""; },
          [](OpEntry& entry, const JsonField& base) {
            entry.attention.lse_base2 = base.is_number() && base.number() == 2;
            if (!entry.attention.lse_base2 && !(base.is_string() && base.string() == "e"))
              base.refuse_type("\"e\" or 2");
          }};
}

std::vector<Attribute> attention_attributes() {
  using Forward = const AttentionOp&;
  const auto dtype = [](Forward op) { return dtype_name(op.operand_dtype); };
  const auto corner = [](Forward op) { return op.bottom_right ? "bottom_right" : "top_left"; };
  return {
      option("", dtype, dtype, [](AttentionOptions&, const JsonField&) {}),
      option(
          "causal", corner, [=](Forward op) { return op.window_right == 0 ? quote(corner(op)) : ""; },
          [](AttentionOptions& options, const JsonField& field) {
            options.causal = static_cast<Causal>(field.choice({"none", "top_left", "bottom_right"}));
          }),
      option(
          "window", [](Forward op) { return fmt::format("window={},{}", op.window_left, op.window_right); },
          [](Forward op) {
            const bool is_window = op.window_left >= 0 || op.window_right > 0;
            return is_window ? fmt::format("[{}, {}]", op.window_left, op.window_right) : "";
          },
          read_window),
      option(
          "scale", [](Forward op) { return fmt::format("scale={}", op.scale); },
          [](Forward op) { return json_number(op.scale); },
          [](AttentionOptions& options, const JsonField& field) { options.scale = field.number(); }),
      option(
          "softcap", [](Forward op) { return fmt::format("softcap={}", op.softcap); },
          [](Forward op) { return op.softcap == 0 ? "" : json_number(op.softcap); },
          [](AttentionOptions& options, const JsonField& field) { options.softcap = field.number(); }),
      lse_base(),
      option(
          "dropout", [](Forward op) { return op.dropout == 0 ? "" : fmt::format("dropout={}", op.dropout); },
          [](Forward op) { return op.dropout == 0 ? "" : json_number(op.dropout); },
          [](AttentionOptions& options, const JsonField& field) { options.dropout = field.number(); })};
}

AttentionOptions options_of(const OpEntry& entry) {
  AttentionOptions options = entry.attention;
  for (const AttentionSideInput& side : attention_side_inputs) options.*side.option = entry.named(side.name);
  return options;
}

std::vector<Value> build_sdpa(Graph& graph, const OpEntry& entry) {
  const AttentionResult result = graph.sdpa(entry.in[0], entry.in[1], entry.in[2], options_of(entry));
  return {result.o, result.lse, result.probability_amax};
}

std::vector<Value> build_sdpa_backward(Graph& graph, const OpEntry& entry) {
  const std::vector<Value>& in = entry.in;
  const AttentionGradients result =
      graph.sdpa_backward(in[0], in[1], in[2], in[3], in[4], in[5], options_of(entry),
                          std::get<AttentionBackwardOp>(entry.op).deterministic);
  std::vector results{result.dq, result.dk, result.dv, result.dsinks};
  if (result.dbias) results.push_back(*result.dbias);
  return results;
}

std::vector<Value> build_sdpa_merge(Graph& graph, const OpEntry& entry) {
  const std::vector<Value>& in = entry.in;
  const MergedAttention result = graph.sdpa_merge({in[0], in[1]}, {in[2], in[3]}, entry.attention.lse_base2);
  return {result.o, result.lse};
}

}  // namespace

std::vector<OpDefinition> attention_ops() {
  constexpr unsigned after_v = ~0U << AttentionOp::cu_seqlens_q, both_lse = 0b1010;
  std::vector<std::pair<std::string_view, int>> named;
  for (const AttentionSideInput& side : attention_side_inputs) named.emplace_back(side.name, side.position);
  std::vector<Attribute> backward = attention_attributes();
  backward.push_back(attribute("deterministic", &AttentionBackwardOp::deterministic));
  return {{"sdpa", AttentionOp{}, 3, "q, k and v", attention_attributes(), named, after_v, build_sdpa, false,
           AttentionOp::saved_o},
          {"sdpa_backward", AttentionBackwardOp{}, 6, "q, k, v, o, do and lse", backward, named, after_v,
           build_sdpa_backward, false, AttentionOp::seqlens_q},
          {"sdpa_merge",
           MergeOp{},
           4,
           "o_a, lse_a, o_b and lse_b",
           {lse_base()},
           {},
           both_lse,
           build_sdpa_merge}};
}

AttentionResult Graph::sdpa(Value q, Value k, Value v, const AttentionOptions& options) {
  AttentionRules rules(*def_, "sdpa", {q, k, v}, options);
  const std::vector<ValueId>& inputs = rules.inputs();
  const auto dtype = rules.gemm_dtype();
  if (!dtype)
    rules.refuse("q, k and v are all computed, and their dtype is unclear; cast them to f16, bf16 or e4m3");
  const AttentionOp op = rules.read_op(*dtype);

  const Shape o = rules.output_shape();
  const std::vector<Value> results = rules.add_node(op, inputs, {o, lse_shape(o), Shape()});
  allow_any_pitches(rules);
  return {results[AttentionOp::o], results[AttentionOp::lse], results[AttentionOp::probability_amax]};
}

AttentionGradients Graph::sdpa_backward(Value q, Value k, Value v, Value o, Value d_o, Value lse,
                                        const AttentionOptions& options, bool deterministic) {
  using In = AttentionOp::Input;
  using Backward = AttentionBackwardOp;
  AttentionRules rules(*def_, "sdpa_backward", {q, k, v}, options);
  rules.add_saved(o, d_o, lse);
  const std::vector<ValueId>& inputs = rules.inputs();
  const std::vector rows{inputs[In::q], inputs[In::k], inputs[In::v], inputs[In::saved_o], inputs[In::d_o]};
  check_has_backward(rules);
  const Backward op{rules.read_op(backward_dtype(rules, rows)), deterministic};
  check_saved(rules, inputs[In::saved_o], inputs[In::d_o], inputs[In::saved_lse]);
  check_base(rules, inputs[In::saved_lse], options.lse_base2);
  if (rules.has(In::cu_seqlens_q)) {
    for (const ValueId value : rows) check_packed_strides(rules, value);
  }

  std::vector shapes{rules.shape_of(In::q), rules.shape_of(In::k), rules.shape_of(In::v),
                     rules.has(In::sinks) ? rules.shape_of(In::sinks) : Shape{0}};
  const bool has_dbias = rules.has(In::bias) && !rules.has(In::cu_seqlens_q);
  if (has_dbias) shapes.push_back(rules.shape_of(In::bias));
  const std::vector<Value> results = rules.add_node(op, inputs, shapes);
  allow_any_pitches(rules);
  return {results[Backward::dq], results[Backward::dk], results[Backward::dv], results[Backward::dsinks],
          has_dbias ? std::optional(results[Backward::dbias]) : std::nullopt};
}

MergedAttention Graph::sdpa_merge(MergedAttention a, MergedAttention b, bool lse_base2) {
  Rules rules(*def_, "sdpa_merge");
  std::vector<ValueId> inputs;
  for (const Value value : {a.o, a.lse, b.o, b.lse})
    inputs.push_back(rules.operand(value, wide_float_dtypes));
  const Shape o = rules.shape(inputs[0]);
  if ((o.size() != 3 && o.size() != 4) || !o.end()[-1].as_constant() || !o.end()[-2].as_constant()) {
    rules.refuse("{} must be [batch, seq, heads, dim] or [tokens, heads, dim], with fixed heads and dim",
                 rules.describe(inputs[0]));
  }
  if (rules.shape(inputs[2]) != o) {
    rules.refuse("{} and {} must have the same shape", rules.describe(inputs[0]), rules.describe(inputs[2]));
  }
  const Shape lse = lse_shape(o);
  for (const ValueId input : {inputs[1], inputs[3]}) {
    if (rules.shape(input) != lse) {
      rules.refuse("the lse of {} must be {}, but is {}", rules.describe(inputs[0]), rules.show(lse),
                   rules.describe(input));
    }
    check_base(rules, input, lse_base2);
  }
  const std::vector<Value> results = rules.add_node(MergeOp{lse_base2}, inputs, {o, lse});
  rules.allow_any_pitch(inputs[1]);
  rules.allow_any_pitch(inputs[3]);
  return {results[AttentionOp::o], results[AttentionOp::lse]};
}

}  // namespace kiln
