// Attention, its backward pass, and the merge of two attentions.
#include "jit/graph/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "jit/graph/ops/definition.h"
#include "jit/support/format.h"

namespace kiln {

bool has_packed_strides(const Dataflow& graph, ValueId value, bool is_output) {
  // The op's other inputs and results have fewer axes.
  if (graph.values[value].shape.size() != 3) return false;
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    if (!std::holds_alternative<AttentionBackwardOp>(node.op)) return false;
    if (node.inputs[AttentionOp::cu_seqlens_q] == no_value) return false;
    const std::vector<ValueId>& values = is_output ? node.outputs : node.inputs;
    return std::find(values.begin(), values.end(), value) != values.end();
  });
}

std::string packed_stride_fault(const Layout& layout, int align, std::span<const std::int64_t> symbols) {
  const auto known = [&](const Expr& size) {
    return symbols.empty() ? size.as_constant() : size.evaluate(symbols);
  };
  const std::int64_t tokens = known(layout.shape[0]).value_or(2);
  const std::int64_t heads = layout.shape[1].evaluate({}), size = layout.shape[2].evaluate({});
  if (tokens == 0) return "";
  if (layout.strides[2] != 1) return "a packed tensor's element stride must be 1";

  // Nothing steps by the stride of a single head or token.
  const std::optional<std::int64_t> head = heads > 1 ? known(layout.strides[1]) : size;
  const bool has_token = tokens > 1 && known(layout.strides[0]);
  const std::int64_t token = has_token ? known(layout.strides[0]).value_or(0) : 0;
  const auto broken = [](const char* which, std::int64_t stride, const std::string& rule) {
    return fmt::format("the {} stride is {} elements, but a packed tensor's must be {}", which, stride, rule);
  };
  if (head && *head < size) return broken("head", *head, fmt::format("at least the head size, {}", size));
  if (has_token && token / heads < head.value_or(size)) {
    return broken("token", token,
                  fmt::format("at least heads x head stride, {} x {}", heads, head.value_or(size)));
  }
  const int unit = useful_align * 8 / dtype_bits(layout.dtype);
  if (heads > 1 && head.value_or(0) % unit != 0) return broken("head", *head, "a multiple of 16 bytes");
  if (token % unit != 0) return broken("token", token, "a multiple of 16 bytes");
  if (align < useful_align)
    return fmt::format("align is {}, but a packed tensor's must be at least 16", align);
  return "";
}

AttentionRules::AttentionRules(GraphDef& def, const char* op, List<Value> operands,
                               const AttentionOptions& options)
    : Rules(def, op), options_(options) {
  for (const Value value : operands) inputs_.push_back(operand(value, attention_dtypes));
  for (const auto side : attention_side_inputs) {
    inputs_.push_back(options.*side ? GraphAccess::id(def, *(options.*side)) : no_value);
  }
}

AttentionOp AttentionRules::read_op(DType dtype) const {
  check_form();
  check_heads(dtype);
  check_side_inputs(dtype);
  check_batch();
  return read_options(dtype);
}

std::string AttentionRules::name(Input input) const {
  return fmt::format("{} ({})", attention_input_names[input], describe(inputs_[input]));
}

Shape AttentionRules::output_shape() const {
  Shape o = shape_of(Input::q);
  o.back() = shape_of(Input::v).back();
  return o;
}

void AttentionRules::check_form() const {
  using enum AttentionOp::Input;
  if (has(page_table) && has(cu_seqlens_kv))
    refuse("keys are paged (page_table) or packed (cu_seqlens_kv), not both");
  if (has(page_table) && !has(seqlens_kv))
    refuse("page_table needs seqlens_kv, the keys used in each sequence");
  if (has(cu_seqlens_kv) && !has(cu_seqlens_q)) refuse("cu_seqlens_kv needs a packed q, with cu_seqlens_q");
  for (const Input input : {q, k, v}) {
    const Input offsets = input == q ? cu_seqlens_q : cu_seqlens_kv;
    if (shape_of(input).size() == (has(offsets) ? 3 : 4)) continue;
    if (input != q && has(page_table))
      refuse("with page_table, {} must be [pages, page_size, heads, dim]", name(input));
    refuse("{} must be [batch, seq, heads, dim] without {}, and [tokens, heads, dim] with it", name(input),
           attention_input_names[offsets]);
  }
  if (!std::equal(shape_of(k).begin(), shape_of(k).end() - 1, shape_of(v).begin())) {
    refuse("{} and {} must agree on all axes but the last", name(k), name(v));
  }
  if (has(page_table)) fixed(k, 1, "page size");
}

std::int64_t AttentionRules::fixed(Input input, std::size_t axis, std::string_view what) const {
  const std::int64_t number = shape_of(input)[axis].as_constant().value_or(0);
  if (number == 0) refuse("the {} of {} must be a fixed number from 1", what, name(input));
  return number;
}

void AttentionRules::check_heads(DType dtype) const {
  using enum AttentionOp::Input;
  const std::int64_t query_heads = fixed(q, shape_of(q).size() - 2, "head count");
  const std::int64_t key_heads = fixed(k, shape_of(k).size() - 2, "head count");
  if (query_heads % key_heads != 0) {
    refuse("the {} heads of {} are no multiple of the {} heads of {}", query_heads, name(q), key_heads,
           name(k));
  }
  constexpr std::int64_t max_head_size = 256;
  const int step = dtype == DType::e4m3 ? 16 : 8;
  for (const Input input : {q, k, v}) {
    const std::int64_t size = fixed(input, shape_of(input).size() - 1, "head size");
    if (size % step == 0 && size <= max_head_size) continue;
    refuse("the head size of {} is {}; supported for {}: multiples of {} up to {}", name(input), size,
           dtype_name(dtype), step, max_head_size);
  }
  if (shape_of(q).back() != shape_of(k).back())
    refuse("{} and {} must have the same head size", name(q), name(k));
}

void AttentionRules::check_side_input(Input input, List<DType> dtypes, bool shape_fits,
                                      std::string_view form) const {
  const TensorDef* tensor = declared(inputs_[input]);
  if (tensor == nullptr) refuse("{} must be a declared input", name(input));
  check_dtype(name(input), tensor->dtype, dtypes);
  if (!shape_fits) refuse("{} must be {}", name(input), form);
  if (!shape_of(input).empty() && shape_of(input).back() != 1 && tensor->strides.back() != 1) {
    refuse("{} must have stride 1 on its last axis", name(input));
  }
}

void AttentionRules::check_side_inputs(DType dtype) const {
  using enum AttentionOp::Input;
  for (const Input input : {cu_seqlens_q, cu_seqlens_kv}) {
    if (!has(input)) continue;
    check_side_input(input, {DType::i32}, shape_of(input).size() == 1 && shape_of(input)[0] != 0,
                     "[batch + 1]");
  }
  if (has(seqlens_kv))
    check_side_input(seqlens_kv, {DType::i32}, shape_of(seqlens_kv).size() == 1, "[batch]");
  if (has(page_table))
    check_side_input(page_table, {DType::i32}, shape_of(page_table).size() == 2, "[batch, max_pages]");
  if (has(sinks)) {
    const Shape heads{shape_of(q).end()[-2]};
    check_side_input(sinks, wide_float_dtypes, shape_of(sinks) == heads,
                     show(heads) + ", one for each query head");
  }
  for (const Input input : {q_scale, k_scale, v_scale}) {
    if (!has(input)) continue;
    if (dtype != DType::e4m3)
      refuse("{} is for e4m3 operands, but they are {}", name(input), dtype_name(dtype));
    check_side_input(input, {DType::f32}, element_count(shape_of(input)) == 1, "one element");
  }
}

void AttentionRules::check_batch() const {
  using enum AttentionOp::Input;
  if (has(cu_seqlens_kv) && shape_of(cu_seqlens_q) != shape_of(cu_seqlens_kv)) {
    refuse("{} and {} must have the same length", name(cu_seqlens_q), name(cu_seqlens_kv));
  }
  std::vector<Input> batched;
  if (!has(cu_seqlens_q)) batched.push_back(q);
  if (!has(cu_seqlens_kv) && !has(page_table)) batched.push_back(k);
  if (has(seqlens_kv)) batched.push_back(seqlens_kv);
  if (has(page_table)) batched.push_back(page_table);
  for (const Input input : batched) {
    const Expr& batch = shape_of(input)[0];
    if (batch != shape_of(batched[0])[0])
      refuse("{} and {} must have the same batch", name(batched[0]), name(input));
    if (!has(cu_seqlens_q)) continue;
    // Between different symbols, only a launch can tell.
    const Expr& bounds = shape_of(cu_seqlens_q)[0];
    if (bounds == batch || (bounds.as_constant() && batch.as_constant() && bounds != batch + 1)) {
      refuse("{} must be one longer than the batch of {}", name(cu_seqlens_q), name(input));
    }
  }
}

AttentionOp AttentionRules::read_options(DType dtype) const {
  if (options_.causal < Causal::none || options_.causal > Causal::bottom_right) {
    refuse("{} is not a kind of causal mask", static_cast<int>(options_.causal));
  }
  for (const std::int64_t side : {options_.window_left, options_.window_right}) {
    if (side < -1) refuse("a side of the window is {}, but must be 0 or more, or -1 for unbounded", side);
  }
  const double scale =
      options_.scale.value_or(1 / std::sqrt(static_cast<double>(shape_of(Input::q).back().evaluate({}))));
  const auto is_positive = [](double number) {
    return number > 0 && std::isnormal(static_cast<float>(number));
  };
  if (!is_positive(scale)) refuse("scale is {}, but must be finite and positive in f32", scale);
  if (options_.softcap != 0 && !is_positive(options_.softcap)) {
    refuse("softcap is {}, but must be finite and positive in f32, or 0 for none", options_.softcap);
  }
  const auto bounded = [](std::int64_t side) { return side > max_extent ? -1 : side; };
  const std::int64_t left = bounded(options_.window_left);
  const std::int64_t right = options_.causal == Causal::none ? bounded(options_.window_right) : 0;
  return {.operand_dtype = dtype,
          .bottom_right = options_.causal != Causal::top_left && (left >= 0 || right >= 0),
          .window_left = left,
          .window_right = right,
          .scale = static_cast<float>(scale),
          .softcap = std::abs(static_cast<float>(options_.softcap)),
          .lse_base2 = options_.lse_base2};
}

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

// An attribute of sdpa and of its backward pass. `key` and `write` take the AttentionOp, and `read` fills the
// options.
template <class Key, class Write, class Read>
Attribute option(std::string_view name, Key key, Write write, Read read) {
  const auto forward = [](const Op& op) -> const AttentionOp& {
    const auto* backward = std::get_if<AttentionBackwardOp>(&op);
    return backward != nullptr ? backward->forward : std::get<AttentionOp>(op);
  };
  return {name, [=](const Op& op) { return std::string(key(forward(op))); },
          [=](const Op& op) { return std::string(write(forward(op))); },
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
    if (const auto* backward = std::get_if<AttentionBackwardOp>(&op)) return backward->forward.lse_base2;
    const auto* merge = std::get_if<MergeOp>(&op);
    return merge != nullptr ? merge->lse_base2 : std::get<AttentionOp>(op).lse_base2;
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
      lse_base()};
}

AttentionOptions options_of(const OpEntry& entry) {
  AttentionOptions options = entry.attention;
  for (std::size_t side = 0; side < attention_side_inputs.size(); ++side)
    options.*attention_side_inputs[side] =
        entry.named(attention_input_names[AttentionOp::cu_seqlens_q + side]);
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
  return {result.dq, result.dk, result.dv, result.dsinks};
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
  for (int input = AttentionOp::cu_seqlens_q; input < AttentionOp::input_count; ++input)
    named.emplace_back(attention_input_names[input], input);
  std::vector<Attribute> backward = attention_attributes();
  backward.push_back(attribute("deterministic", &AttentionBackwardOp::deterministic));
  return {{"sdpa", AttentionOp{}, 3, "q, k and v", attention_attributes(), named, after_v, build_sdpa},
          {"sdpa_backward", AttentionBackwardOp{}, 6, "q, k, v, o, do and lse", backward, named, after_v,
           build_sdpa_backward},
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
