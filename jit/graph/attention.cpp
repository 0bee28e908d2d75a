// Building attention, its backward pass, and the merge of two attentions.
#include <algorithm>
#include <cmath>

#include "jit/graph/packed_strides.h"
#include "jit/graph/rules.h"

namespace kiln {
namespace {

using Input = AttentionOp::Input;

constexpr DType attention_dtypes[] = {DType::f16, DType::bf16, DType::e4m3};
constexpr DType gradient_dtypes[] = {DType::f16, DType::bf16};
constexpr std::int64_t max_head_size = 256;

// [batch, heads, seq] for [batch, seq, heads, dim], and [heads, tokens] for [tokens, heads, dim].
Shape lse_shape(Shape rows) {
  rows.pop_back();
  std::swap(rows.end()[-1], rows.end()[-2]);
  return rows;
}

// The base of a log-sum-exp that this graph computes.
std::optional<bool> known_base2(const Node* producer) {
  if (producer == nullptr) return std::nullopt;
  if (const auto* attention = std::get_if<AttentionOp>(&producer->op)) return attention->lse_base2;
  if (const auto* merge = std::get_if<MergeOp>(&producer->op)) return merge->lse_base2;
  return std::nullopt;
}

void check_base(const Rules& rules, ValueId lse, bool base2) {
  if (known_base2(rules.producer(lse)) != !base2) return;
  rules.refuse("lse_base is {}, but an lse is computed in the other base", base2 ? "2" : "e");
}

class AttentionRules : public Rules {
 public:
  AttentionRules(GraphDef& def, const char* op, List<Value> operands, const AttentionOptions& options)
      : Rules(def, op) {
    for (const Value value : operands) inputs_.push_back(operand(value, attention_dtypes));
    for (const auto side : attention_side_inputs) {
      inputs_.push_back(options.*side ? GraphAccess::id(def, *(options.*side)) : no_value);
    }
  }

  ValueId add(const AttentionOptions& options) {
    const auto dtype = operand_dtype({inputs_[q], inputs_[k], inputs_[v]}, attention_dtypes);
    if (!dtype)
      refuse("q, k and v are all computed, and their dtype is unclear; cast them to f16, bf16 or e4m3");
    check_operands(*dtype);

    const Shape o = output_shape();
    const ValueId result = add_node(read_options(options, *dtype), inputs_, {o, lse_shape(o), Shape()});
    if (has(page_table)) allow_any_pitch(inputs_[page_table]);
    return result;
  }

 protected:
  static constexpr Input q = Input::q, k = Input::k, v = Input::v, cu_seqlens_q = Input::cu_seqlens_q,
                         cu_seqlens_kv = Input::cu_seqlens_kv, seqlens_kv = Input::seqlens_kv,
                         page_table = Input::page_table, sinks = Input::sinks;

  bool has(Input input) const { return inputs_[input] != no_value; }
  const Shape& of(Input input) const { return shape(inputs_[input]); }
  std::string name(Input input) const {
    return fmt::format("{} ({})", attention_input_names[input], describe(inputs_[input]));
  }

  Shape output_shape() const {
    Shape o = of(q);
    o.back() = of(v).back();
    return o;
  }

  void check_operands(DType dtype) const {
    check_form();
    check_heads(dtype);
    check_side_inputs(dtype);
    check_batch();
  }

  void check_form() const {
    if (has(page_table) && has(cu_seqlens_kv))
      refuse("keys are paged (page_table) or packed (cu_seqlens_kv), not both");
    if (has(page_table) && !has(seqlens_kv))
      refuse("page_table needs seqlens_kv, the keys used in each sequence");
    if (has(cu_seqlens_kv) && !has(cu_seqlens_q)) refuse("cu_seqlens_kv needs a packed q, with cu_seqlens_q");
    for (const Input input : {q, k, v}) {
      const Input offsets = input == q ? cu_seqlens_q : cu_seqlens_kv;
      if (of(input).size() == (has(offsets) ? 3 : 4)) continue;
      if (input != q && has(page_table))
        refuse("with page_table, {} must be [pages, page_size, heads, dim]", name(input));
      refuse("{} must be [batch, seq, heads, dim] without {}, and [tokens, heads, dim] with it", name(input),
             attention_input_names[offsets]);
    }
    if (!std::equal(of(k).begin(), of(k).end() - 1, of(v).begin())) {
      refuse("{} and {} must agree on all axes but the last", name(k), name(v));
    }
    if (has(page_table)) fixed(k, 1, "page size");
  }

  std::int64_t fixed(Input input, std::size_t axis, std::string_view what) const {
    const std::int64_t number = of(input)[axis].as_constant().value_or(0);
    if (number == 0) refuse("the {} of {} must be a fixed number from 1", what, name(input));
    return number;
  }

  void check_heads(DType dtype) const {
    const std::int64_t query_heads = fixed(q, of(q).size() - 2, "head count");
    const std::int64_t key_heads = fixed(k, of(k).size() - 2, "head count");
    if (query_heads % key_heads != 0) {
      refuse("the {} heads of {} are no multiple of the {} heads of {}", query_heads, name(q), key_heads,
             name(k));
    }
    const int step = dtype == DType::e4m3 ? 16 : 8;
    for (const Input input : {q, k, v}) {
      const std::int64_t size = fixed(input, of(input).size() - 1, "head size");
      if (size % step == 0 && size <= max_head_size) continue;
      refuse("the head size of {} is {}; supported for {}: multiples of {} up to {}", name(input), size,
             dtype_name(dtype), step, max_head_size);
    }
    if (of(q).back() != of(k).back()) refuse("{} and {} must have the same head size", name(q), name(k));
  }

  void check_side_input(Input input, List<DType> dtypes, bool shape_fits, std::string_view form) const {
    const TensorDef* tensor = declared(inputs_[input]);
    if (tensor == nullptr) refuse("{} must be a declared input", name(input));
    check_dtype(name(input), tensor->dtype, dtypes);
    if (!shape_fits) refuse("{} must be {}", name(input), form);
    if (!of(input).empty() && of(input).back() != 1 && tensor->strides.back() != 1) {
      refuse("{} must have stride 1 on its last axis", name(input));
    }
  }

  void check_side_inputs(DType dtype) const {
    for (const Input input : {cu_seqlens_q, cu_seqlens_kv}) {
      if (!has(input)) continue;
      check_side_input(input, {DType::i32}, of(input).size() == 1 && of(input)[0] != 0, "[batch + 1]");
    }
    if (has(seqlens_kv)) check_side_input(seqlens_kv, {DType::i32}, of(seqlens_kv).size() == 1, "[batch]");
    if (has(page_table))
      check_side_input(page_table, {DType::i32}, of(page_table).size() == 2, "[batch, max_pages]");
    if (has(sinks)) {
      const Shape heads{of(q).end()[-2]};
      check_side_input(sinks, wide_float_dtypes, of(sinks) == heads,
                       show(heads) + ", one for each query head");
    }
    for (const Input input : {Input::q_scale, Input::k_scale, Input::v_scale}) {
      if (!has(input)) continue;
      if (dtype != DType::e4m3)
        refuse("{} is for e4m3 operands, but they are {}", name(input), dtype_name(dtype));
      check_side_input(input, {DType::f32}, element_count(of(input)) == 1, "one element");
    }
  }

  void check_batch() const {
    if (has(cu_seqlens_kv) && of(cu_seqlens_q) != of(cu_seqlens_kv)) {
      refuse("{} and {} must have the same length", name(cu_seqlens_q), name(cu_seqlens_kv));
    }
    std::vector<Input> batched;
    if (!has(cu_seqlens_q)) batched.push_back(q);
    if (!has(cu_seqlens_kv) && !has(page_table)) batched.push_back(k);
    if (has(seqlens_kv)) batched.push_back(seqlens_kv);
    if (has(page_table)) batched.push_back(page_table);
    for (const Input input : batched) {
      const Expr& batch = of(input)[0];
      if (batch != of(batched[0])[0])
        refuse("{} and {} must have the same batch", name(batched[0]), name(input));
      if (!has(cu_seqlens_q)) continue;
      // Between different symbols, only a launch can tell.
      const Expr& bounds = of(cu_seqlens_q)[0];
      if (bounds == batch || (bounds.as_constant() && batch.as_constant() && bounds != batch + 1)) {
        refuse("{} must be one longer than the batch of {}", name(cu_seqlens_q), name(input));
      }
    }
  }

  AttentionOp read_options(const AttentionOptions& options, DType dtype) const {
    if (options.causal < Causal::none || options.causal > Causal::bottom_right) {
      refuse("{} is not a kind of causal mask", static_cast<int>(options.causal));
    }
    for (const std::int64_t side : {options.window_left, options.window_right}) {
      if (side >= -1 && side <= max_extent) continue;
      refuse("a side of the window is {}, but must be from 0 to {}, or -1 for unbounded", side, max_extent);
    }
    const double scale =
        options.scale.value_or(1 / std::sqrt(static_cast<double>(of(q).back().evaluate({}))));
    const auto is_positive = [](double number) {
      return number > 0 && std::isnormal(static_cast<float>(number));
    };
    if (!is_positive(scale)) refuse("scale is {}, but must be finite and positive in f32", scale);
    if (options.softcap != 0 && !is_positive(options.softcap)) {
      refuse("softcap is {}, but must be finite and positive in f32, or 0 for none", options.softcap);
    }
    const std::int64_t right = options.causal == Causal::none ? options.window_right : 0;
    return {.operand_dtype = dtype,
            .bottom_right = options.causal != Causal::top_left && (options.window_left >= 0 || right >= 0),
            .window_left = options.window_left,
            .window_right = right,
            .scale = static_cast<float>(scale),
            .softcap = std::abs(static_cast<float>(options.softcap)),
            .lse_base2 = options.lse_base2};
  }

  std::vector<ValueId> inputs_;
};

class BackwardRules : public AttentionRules {
 public:
  BackwardRules(GraphDef& def, List<Value> operands, List<Value> saved, const AttentionOptions& options)
      : AttentionRules(def, "sdpa_backward", operands, options) {
    for (const Value value : saved) inputs_.push_back(GraphAccess::id(def, value));
  }

  ValueId add_backward(const AttentionOptions& options, bool deterministic) {
    if (has(page_table)) refuse("paged keys have no backward pass; give them dense or packed");
    if (has(seqlens_kv)) refuse("seqlens_kv has no backward pass; pack the sequences, with cu_seqlens_kv");
    if (has(cu_seqlens_q) != has(cu_seqlens_kv))
      refuse("give both cu_seqlens_q and cu_seqlens_kv, or neither");
    const std::vector rows{inputs_[q], inputs_[k], inputs_[v], inputs_[o], inputs_[d_o]};
    if (operand_dtype({inputs_[q]}, attention_dtypes) == DType::e4m3)
      refuse("FP8 attention has no backward pass; supported: f16, bf16");
    const auto dtype = operand_dtype(rows, gradient_dtypes);
    if (!dtype) refuse("all operands are computed, and their dtype is unclear; cast them to f16 or bf16");
    check_dtype("the operands' dtype", *dtype, gradient_dtypes);
    check_operands(*dtype);
    check_saved(options.lse_base2);
    if (has(cu_seqlens_q)) {
      for (const ValueId input : rows) check_packed_strides(input);
    }

    const Shape dsinks = has(sinks) ? of(sinks) : Shape{0};
    const ValueId first = add_node(AttentionBackwardOp{read_options(options, *dtype), deterministic}, inputs_,
                                   {of(q), of(k), of(v), dsinks});
    allow_any_pitch(inputs_[lse]);
    return first;
  }

 private:
  static constexpr int o = AttentionBackwardOp::o, d_o = AttentionBackwardOp::d_o,
                       lse = AttentionBackwardOp::lse;

  void check_saved(bool lse_base2) const {
    const auto check_shape = [&](std::string_view role, int input, const Shape& wanted) {
      if (shape(inputs_[input]) == wanted) return;
      refuse("{} ({}) must be {}", role, describe(inputs_[input]), show(wanted));
    };
    check_shape("o", o, output_shape());
    check_shape("do", d_o, output_shape());
    check_shape("lse", lse, lse_shape(of(q)));
    if (const TensorDef* tensor = declared(inputs_[lse]))
      check_dtype(fmt::format("lse ({})", describe(inputs_[lse])), tensor->dtype, {DType::f32});
    check_base(*this, inputs_[lse], lse_base2);
  }

  void check_packed_strides(ValueId input) const {
    const TensorDef* tensor = declared(input);
    if (tensor == nullptr) return;
    const std::string fault =
        packed_stride_fault({shape(input), tensor->strides, tensor->dtype}, tensor->align);
    if (!fault.empty()) refuse("{}: {}", describe(input), fault);
  }
};

}  // namespace

AttentionResult Graph::sdpa(Value q, Value k, Value v, const AttentionOptions& options) {
  const ValueId first = AttentionRules(*def_, "sdpa", {q, k, v}, options).add(options);
  const auto result = [&](AttentionOp::Output output) { return GraphAccess::value(*def_, first + output); };
  return {result(AttentionOp::o), result(AttentionOp::lse), result(AttentionOp::probability_amax)};
}

AttentionGradients Graph::sdpa_backward(Value q, Value k, Value v, Value o, Value d_o, Value lse,
                                        const AttentionOptions& options, bool deterministic) {
  const ValueId first =
      BackwardRules(*def_, {q, k, v}, {o, d_o, lse}, options).add_backward(options, deterministic);
  const auto result = [&](int output) { return GraphAccess::value(*def_, first + output); };
  using enum AttentionBackwardOp::Output;
  return {result(dq), result(dk), result(dv), result(dsinks)};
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
  const ValueId first = rules.add_node(MergeOp{lse_base2}, inputs, {o, lse});
  rules.allow_any_pitch(inputs[1]);
  rules.allow_any_pitch(inputs[3]);
  return {GraphAccess::value(*def_, first), GraphAccess::value(*def_, first + 1)};
}

}  // namespace kiln
