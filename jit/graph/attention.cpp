// Building attention, its backward pass, and the merge of two attentions.
#include <utility>

#include "jit/graph/attention_rules.h"
#include "jit/graph/packed_strides.h"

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
  if (rules.has(seqlens_kv))
    rules.refuse("seqlens_kv has no backward pass; pack the sequences, with cu_seqlens_kv");
  if (rules.has(cu_seqlens_q) != rules.has(cu_seqlens_kv))
    rules.refuse("give both cu_seqlens_q and cu_seqlens_kv, or neither");
  if (rules.operand_dtype({rules.inputs()[q]}, attention_dtypes) == DType::e4m3)
    rules.refuse("FP8 attention has no backward pass; supported: f16, bf16");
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

}  // namespace

AttentionResult Graph::sdpa(Value q, Value k, Value v, const AttentionOptions& options) {
  AttentionRules rules(*def_, "sdpa", {q, k, v}, options);
  const std::vector<ValueId>& inputs = rules.inputs();
  const auto dtype = rules.operand_dtype(std::span(inputs).first(AttentionOp::v + 1), attention_dtypes);
  if (!dtype)
    rules.refuse("q, k and v are all computed, and their dtype is unclear; cast them to f16, bf16 or e4m3");
  const AttentionOp op = rules.read_op(*dtype);

  const Shape o = rules.output_shape();
  const std::vector<Value> results = rules.add_node(op, inputs, {o, lse_shape(o), Shape()});
  if (rules.has(AttentionOp::page_table)) rules.allow_any_pitch(inputs[AttentionOp::page_table]);
  return {results[AttentionOp::o], results[AttentionOp::lse], results[AttentionOp::probability_amax]};
}

AttentionGradients Graph::sdpa_backward(Value q, Value k, Value v, Value o, Value d_o, Value lse,
                                        const AttentionOptions& options, bool deterministic) {
  using Forward = AttentionOp;
  using Backward = AttentionBackwardOp;
  AttentionRules rules(*def_, "sdpa_backward", {q, k, v}, options);
  std::vector<ValueId> inputs = rules.inputs();
  for (const Value saved : {o, d_o, lse}) inputs.push_back(GraphAccess::id(*def_, saved));
  const std::vector rows{inputs[Forward::q], inputs[Forward::k], inputs[Forward::v], inputs[Backward::o],
                         inputs[Backward::d_o]};
  check_has_backward(rules);
  const Backward op{rules.read_op(backward_dtype(rules, rows)), deterministic};
  check_saved(rules, inputs[Backward::o], inputs[Backward::d_o], inputs[Backward::lse]);
  check_base(rules, inputs[Backward::lse], options.lse_base2);
  if (rules.has(Forward::cu_seqlens_q)) {
    for (const ValueId value : rows) check_packed_strides(rules, value);
  }

  const Shape dsinks = rules.has(Forward::sinks) ? rules.shape_of(Forward::sinks) : Shape{0};
  const std::vector<Value> results = rules.add_node(
      op, inputs,
      {rules.shape_of(Forward::q), rules.shape_of(Forward::k), rules.shape_of(Forward::v), dsinks});
  rules.allow_any_pitch(inputs[Backward::lse]);
  return {results[Backward::dq], results[Backward::dk], results[Backward::dv], results[Backward::dsinks]};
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
