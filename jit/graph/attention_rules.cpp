// Checks attention's operands, side inputs and options.
#include "jit/graph/attention_rules.h"

#include <algorithm>
#include <cmath>

namespace kiln {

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
    if (side >= -1 && side <= max_extent) continue;
    refuse("a side of the window is {}, but must be from 0 to {}, or -1 for unbounded", side, max_extent);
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
  const std::int64_t right = options_.causal == Causal::none ? options_.window_right : 0;
  return {.operand_dtype = dtype,
          .bottom_right = options_.causal != Causal::top_left && (options_.window_left >= 0 || right >= 0),
          .window_left = options_.window_left,
          .window_right = right,
          .scale = static_cast<float>(scale),
          .softcap = std::abs(static_cast<float>(options_.softcap)),
          .lse_base2 = options_.lse_base2};
}

}  // namespace kiln
