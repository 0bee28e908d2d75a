// What attention and its backward pass ask of their inputs and options.
#include "jit/graph/ops/attention_rules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "jit/graph/ops/scores.h"
#include "jit/support/format.h"

namespace kiln {

bool has_packed_strides(const Dataflow& graph, ValueId value, bool is_output) {
  // The op's other inputs and results have fewer axes.
  if (graph.values[value].shape.size() != 3) return false;
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    if (!std::holds_alternative<AttentionBackwardOp>(node.op)) return false;
    if (node.inputs[AttentionOp::cu_seqlens_q] == no_value) return false;
    const std::span values =
        is_output ? std::span(node.outputs) : std::span(node.inputs).first(AttentionOp::bias);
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

std::vector<AttentionOp::Input> inputs_by_sequence(const Dataflow& graph, std::span<const ValueId> inputs) {
  using In = AttentionOp::Input;
  std::vector<In> found;
  // With a rank, the input may also broadcast.
  const auto add = [&](List<In> some, std::size_t rank = 0) {
    for (const In input : some) {
      if (inputs[input] == no_value) continue;
      const Shape& shape = graph.values[inputs[input]].shape;
      if (rank == 0 || (shape.size() == rank && shape[0] != 1)) found.push_back(input);
    }
  };
  add({In::seqlens_q, In::seqlens_kv, In::kv_starts, In::page_table});
  add({In::q_scale, In::k_scale, In::v_scale}, 2);
  add({In::bias, In::score_function, In::mask, In::mask_function}, 4);
  return found;
}

AttentionRules::AttentionRules(GraphDef& def, const char* op, List<Value> operands,
                               const AttentionOptions& options)
    : Rules(def, op), options_(options) {
  for (const Value value : operands) inputs_.push_back(operand(value, attention_dtypes));
  inputs_.resize(AttentionOp::input_count, no_value);
  for (const auto& [position, name, option] : attention_side_inputs) {
    if (options.*option) inputs_[position] = GraphAccess::id(def, *(options.*option));
  }
}

void AttentionRules::add_saved(Value o, Value d_o, Value lse) {
  inputs_[Input::saved_o] = GraphAccess::id(graph(), o);
  inputs_[Input::d_o] = GraphAccess::id(graph(), d_o);
  inputs_[Input::saved_lse] = GraphAccess::id(graph(), lse);
}

std::string_view input_name(AttentionOp::Input input) {
  for (const AttentionSideInput& side : attention_side_inputs) {
    if (side.position == input) return side.name;
  }
  return std::array{"q", "k", "v"}.at(input);
}

bool AttentionRules::has_fp8_cache() const {
  const auto is_fp8 = [&](Input input) {
    return viewed(inputs_[input]) != nullptr && viewed(inputs_[input])->dtype == DType::e4m3;
  };
  return is_fp8(Input::k) && is_fp8(Input::v);
}

std::optional<DType> AttentionRules::gemm_dtype() const {
  std::vector<ValueId> operands{inputs_[Input::q]};
  if (has(Input::qv)) operands.push_back(inputs_[Input::qv]);
  // Computed queries are rounded to the dtype of the keys.
  if (!has_fp8_cache() || viewed(operands[0]) == nullptr)
    operands.insert(operands.end(), {inputs_[Input::k], inputs_[Input::v]});
  return operand_dtype(operands, attention_dtypes);
}

AttentionOp AttentionRules::read_op(DType dtype) const {
  check_form();
  check_heads(dtype);
  check_side_inputs();
  check_scales(dtype);
  check_batch();
  check_functions();
  return read_options(dtype);
}

std::string AttentionRules::name(Input input) const {
  return fmt::format("{} ({})", input_name(input), describe(inputs_[input]));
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
           input_name(offsets));
  }
  if (!std::equal(shape_of(k).begin(), shape_of(k).end() - 1, shape_of(v).begin())) {
    refuse("{} and {} must agree on all axes but the last", name(k), name(v));
  }
  if (has(page_table)) fixed(k, 1, "page size");
  if (has(qv) && shape_of(qv) != output_shape())
    refuse("{} must be {}: the rows of q, with the head size of v", name(qv), show(output_shape()));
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
  const bool is_fp8 = dtype == DType::e4m3;
  const int step = is_fp8 || has_fp8_cache() ? 16 : 8;
  for (const Input input : {q, k, v}) {
    const std::int64_t size = fixed(input, shape_of(input).size() - 1, "head size");
    const bool is_wide = size == 512 || (size == 576 && input != v);
    if ((size % step == 0 && size <= usual_head_size) || (is_wide && !is_fp8)) continue;
    refuse("the head size of {} is {}; supported for {}: multiples of {} up to {}{}", name(input), size,
           dtype_name(step == 16 ? DType::e4m3 : dtype), step, usual_head_size,
           is_fp8       ? ""
           : input == v ? ", and 512"
                        : ", 512 and 576");
  }
  if (has(qv) && is_fp8) refuse("qv needs queries of f16 or bf16");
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

void AttentionRules::check_side_inputs() const {
  using enum AttentionOp::Input;
  for (const Input input : {cu_seqlens_q, cu_seqlens_kv}) {
    if (!has(input)) continue;
    check_side_input(input, {DType::i32}, shape_of(input).size() == 1 && shape_of(input)[0] != 0,
                     "[batch + 1]");
  }
  for (const Input input : {seqlens_q, seqlens_kv, kv_starts}) {
    if (has(input)) check_side_input(input, {DType::i32}, shape_of(input).size() == 1, "[batch]");
  }
  if (has(seed)) check_side_input(seed, {DType::i32}, shape_of(seed) == Shape{2}, "[2]");
  if (has(page_table))
    check_side_input(page_table, {DType::i32}, shape_of(page_table).size() == 2, "[batch, max_pages]");
  if (has(sinks)) {
    const Shape heads{shape_of(q).end()[-2]};
    check_side_input(sinks, wide_float_dtypes, shape_of(sinks) == heads,
                     show(heads) + ", one for each query head");
  }
}

void AttentionRules::check_scales(DType dtype) const {
  using enum AttentionOp::Input;
  for (const Input input : {q_scale, k_scale, v_scale}) {
    if (!has(input)) continue;
    if (dtype != DType::e4m3 && (input == q_scale || !has_fp8_cache()))
      refuse("{} is for e4m3 operands, but they are {}", name(input), dtype_name(dtype));
    const TensorDef* tensor = declared(inputs_[input]);
    if (tensor == nullptr) refuse("{} must be a declared input", name(input));
    check_dtype(name(input), tensor->dtype, {DType::f32});
    const Shape& shape = shape_of(input);
    if (element_count(shape) != 1 && (shape.size() != 2 || shape[1] != shape_of(k).end()[-2]))
      refuse("{} must be one element, or [batch, {}]: one for each KV head", name(input),
             show(shape_of(k).end()[-2]));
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
  for (const Input input : inputs_by_sequence(graph(), inputs_)) batched.push_back(input);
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

void AttentionRules::check_functions() const {
  using enum AttentionOp::Input;
  // Packed and paged tokens have no axis that is the same for every sequence.
  const Shape scores{shape_of(q).end()[-2], has(cu_seqlens_q) ? 1 : shape_of(q)[1],
                     has(cu_seqlens_kv) || has(page_table) ? 1 : shape_of(k)[1]};
  for (const Input input : {bias, score_function, mask, mask_function}) {
    if (!has(input)) continue;
    const ValueDef& value = graph().values[inputs_[input]];
    if (const TensorDef* tensor = declared(inputs_[input]))
      check_dtype(name(input), tensor->dtype, readable_dtypes);
    if (input != score_function && value.score_use == ScoreUse::score)
      refuse("{} reads the score, which only score_function may", name(input));
    if (input >= mask && !value.is_integer)
      refuse("{} must be boolean, or the result of a comparison; numbers to add are the bias", name(input));
    bool fits = value.shape.size() <= 4;
    for (int axis = -std::min<int>(3, std::ssize(value.shape)); axis < 0; ++axis)
      fits = fits && (value.shape.end()[axis] == 1 || value.shape.end()[axis] == scores.end()[axis]);
    if (!fits) {
      refuse("{} must broadcast to [batch, heads, queries, keys], which is [batch, {}", name(input),
             show(scores).substr(1));
    }
  }
  const std::size_t ops = score_nodes(graph(), std::span(inputs_).subspan(bias)).size();
  if (ops > max_score_ops)
    refuse("the score and mask functions have {} ops, over the limit of {}", ops, max_score_ops);
}

AttentionOp AttentionRules::read_options(DType dtype) const {
  if (options_.causal < Causal::none || options_.causal > Causal::bottom_right) {
    refuse("{} is not a kind of causal mask", static_cast<int>(options_.causal));
  }
  for (const std::int64_t side : {options_.window_left, options_.window_right}) {
    if (side < -1) refuse("a side of the window is {}, but must be 0 or more, or -1 for unbounded", side);
  }
  const Expr terms = shape_of(Input::q).back() + (has(Input::qv) ? shape_of(Input::qv).back() : 0);
  const double scale = options_.scale.value_or(1 / std::sqrt(static_cast<double>(terms.evaluate({}))));
  const auto is_positive = [](double number) {
    return number > 0 && std::isnormal(static_cast<float>(number));
  };
  if (!is_positive(scale)) refuse("scale is {}, but must be finite and positive in f32", scale);
  if (options_.softcap != 0 && !is_positive(options_.softcap)) {
    refuse("softcap is {}, but must be finite and positive in f32, or 0 for none", options_.softcap);
  }
  const auto dropout = static_cast<float>(options_.dropout);
  if (!(dropout >= 0 && dropout < 1))
    refuse("dropout is {}, but must be at least 0 and under 1", options_.dropout);
  if (has(Input::seed) != (dropout > 0)) refuse("dropout needs a seed, and a seed needs dropout");
  if (dropout > 0 && (dtype == DType::e4m3 || has_fp8_cache()))
    refuse("dropout needs operands of f16 or bf16");
  const auto bounded = [](std::int64_t side) { return side > max_extent ? -1 : side; };
  const std::int64_t left = bounded(options_.window_left);
  const std::int64_t right = options_.causal == Causal::none ? bounded(options_.window_right) : 0;
  return {.operand_dtype = dtype,
          .bottom_right = options_.causal != Causal::top_left && (left >= 0 || right >= 0),
          .window_left = left,
          .window_right = right,
          .scale = static_cast<float>(scale),
          .softcap = std::abs(static_cast<float>(options_.softcap)),
          .lse_base2 = options_.lse_base2,
          .dropout = std::abs(dropout)};
}

}  // namespace kiln
