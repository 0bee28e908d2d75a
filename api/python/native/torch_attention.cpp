// The launches behind kiln.torch.attention, its backward pass, and merge_attention.
#include <vector>

#include "api/ops/attention.h"
#include "api/python/native/bindings.h"
#include "api/python/native/torch_ops.h"

namespace kiln::python {
namespace {

using ops::Form;
using ops::form_of;

std::int64_t heads_of(const TensorView& view) { return view.shape.at(view.rank - 2); }
std::int64_t size_of(const TensorView& view) { return view.shape.at(view.rank - 1); }

// What the copy engine needs of a tensor of heads.
bool suits_kernels(const TensorView& view) {
  return form_of(view) == Form{view.dtype, view.rank - 1, Form::full_align};
}

// What the backward pass also needs of a packed tensor: its heads lie side by side within each token.
bool is_token_major(const TensorView& view) {
  const std::int64_t head = heads_of(view) > 1 ? view.stride[1] : size_of(view);
  return head >= size_of(view) && (view.shape[0] <= 1 || view.stride[0] >= heads_of(view) * head);
}

// Gathers one launch's tensors in binding order, and holds the copies that it had to make.
class Operands {
 public:
  explicit Operands(TorchHost& host, bool backward = false) : host_(host), backward_(backward) {
    views_.reserve(28);
  }

  TensorView add(nb::handle tensor, std::string_view name) {
    return views_.emplace_back(host_.view(tensor, name));
  }

  TensorView add_heads(nb::handle tensor, std::string_view name) {
    const TensorView view = add(tensor, name);
    const bool fits = suits_kernels(view) && (!backward_ || view.rank != 3 || is_token_major(view));
    return fits ? view : replace_with_copy(tensor, name);
  }

  std::optional<TensorView> add_side(nb::handle tensor, std::string_view name) {
    if (tensor.is_none()) return std::nullopt;
    const TensorView view = add(tensor, name);
    const bool strided = view.rank > 0 && size_of(view) > 1 && view.stride[view.rank - 1] != 1;
    return strided ? replace_with_copy(tensor, name) : view;
  }

  // `by_head` is set if it has more than one element.
  bool add_scale(nb::handle tensor, std::string_view name, bool& by_head) {
    if (tensor.is_none()) return false;
    const TensorView view = add(tensor, name);
    if (view.rank == 0) views_.back() = TensorView(view.data, view.dtype, {1}, {}, view.device);
    by_head = view.rank == 2;
    return true;
  }

  // Python has given it four axes. One of a single batch entry or key shares the plan of those of several.
  std::optional<ops::OverScores> add_over_scores(nb::handle tensor, std::string_view name,
                                                 std::int64_t keys) {
    if (tensor.is_none()) return std::nullopt;
    const TensorView view = add(tensor, name);
    const bool has_keys = view.shape[3] != 1 || keys == 1;
    const bool has_batch = view.shape[0] != 1 || (views_[0].rank == 4 && views_[0].shape[0] == 1);
    const int unit_axis = has_keys && (view.stride[3] == 1 || view.shape[3] <= 1) ? 3 : Form::no_axis;
    return {{ops::by_element(view.dtype, unit_axis),
             {has_batch, view.shape[1] != 1, view.shape[2] != 1, has_keys}}};
  }

  List<TensorView> views() const { return views_; }

 private:
  TensorView replace_with_copy(nb::handle tensor, std::string_view name) {
    const nb::object fresh = tensor.attr("new_empty")(tensor.attr("shape"));
    return views_.back() = host_.view(copies_.emplace_back(fresh.attr("copy_")(tensor)), name);
  }

  TorchHost& host_;
  bool backward_;
  std::vector<TensorView> views_;
  std::vector<nb::object> copies_;
};

ops::Attention add_inputs(Operands& operands, const nb::list& inputs, const AttentionSettings& settings) {
  const auto& [causal, window_left, window_right, scale, softcap, lse_base2, chunk, dropout] = settings;
  const TensorView queries = operands.add_heads(inputs[0], "q");
  const TensorView keys = operands.add_heads(inputs[1], "k");
  const TensorView values = operands.add_heads(inputs[2], "v");
  ops::Attention op{.heads = heads_of(queries),
                    .kv_heads = heads_of(keys),
                    .qk_size = size_of(queries),
                    .v_size = size_of(values),
                    .q = form_of(queries),
                    .k = form_of(keys),
                    .v = form_of(values),
                    .causal = to_causal(causal),
                    .window_left = window_left,
                    .window_right = window_right,
                    .scale = scale,
                    .softcap = softcap,
                    .lse_base2 = lse_base2,
                    .chunk = chunk,
                    .dropout = dropout};

  op.packed_queries = operands.add_side(inputs[3], "cu_seqlens_q").has_value();
  op.packed_keys = operands.add_side(inputs[4], "cu_seqlens_kv").has_value();
  op.key_lengths = operands.add_side(inputs[5], "seqlens_kv").has_value();
  if (operands.add_side(inputs[6], "page_table")) op.page_size = keys.shape[1];
  if (const auto sinks = operands.add_side(inputs[7], "sinks")) op.sinks = sinks->dtype;
  op.q_scale = operands.add_scale(inputs[8], "q_scale", op.scales_by_head);
  op.k_scale = operands.add_scale(inputs[9], "k_scale", op.scales_by_head);
  op.v_scale = operands.add_scale(inputs[10], "v_scale", op.scales_by_head);
  op.query_lengths = operands.add_side(inputs[11], "seqlens_q").has_value();
  op.key_starts = operands.add_side(inputs[12], "kv_starts").has_value();
  if (!inputs[13].is_none()) op.qv = form_of(operands.add_heads(inputs[13], "qv"));
  operands.add_side(inputs[14], "seed");
  const std::int64_t key_count = op.packed_keys || op.page_size ? 0 : keys.shape[1];
  op.bias = operands.add_over_scores(inputs[15], "bias", key_count);
  op.mask = operands.add_over_scores(inputs[16], "mask", key_count);
  op.alibi_slopes = operands.add_over_scores(inputs[17], "alibi_slopes", 0);
  op.query_documents = operands.add_over_scores(inputs[18], "documents", 0);
  op.key_documents = operands.add_over_scores(inputs[19], "documents", key_count);
  op.prefix_lengths = operands.add_over_scores(inputs[20], "prefix_lengths", 0);
  return op;
}

}  // namespace

bool attention(TorchHost& host, const nb::list& inputs, const AttentionSettings& settings,
               const nb::list& results, bool callers_out) {
  Operands operands(host);
  ops::Attention op = add_inputs(operands, inputs, settings);
  const TensorView o = host.view(results[0], "out");
  if (callers_out && !(suits_kernels(o) && can_fill(o, operands.views()))) return false;
  op.o = form_of(operands.add(results[0], "out"));
  op.lse = operands.add_side(results[1], "lse").has_value();
  op.amax = operands.add_side(results[2], "o_amax") && operands.add_side(results[3], "probability_amax");
  host.launch(op, operands.views(), inputs[0]);
  if (callers_out) host.mark_written(results[0]);
  return true;
}

void attention_backward(TorchHost& host, const nb::list& inputs, const AttentionSettings& settings,
                        nb::handle o, nb::handle d_o, nb::handle lse, bool deterministic,
                        const nb::list& gradients) {
  Operands operands(host, true);
  ops::AttentionBackward op{add_inputs(operands, inputs, settings), deterministic};
  op.dbias = gradients.size() > (op.forward.sinks ? 4U : 3U);
  op.forward.o = form_of(operands.add_heads(o, "out"));
  operands.add_heads(d_o, "the gradient of out");
  operands.add(lse, "lse");
  for (const nb::handle gradient : gradients) operands.add(gradient, "a gradient");
  host.launch(op, operands.views(), inputs[0]);
}

void merge_attention(TorchHost& host, nb::handle o_a, nb::handle lse_a, nb::handle o_b, nb::handle lse_b,
                     bool lse_base2, nb::handle o, nb::handle lse) {
  Operands operands(host);
  const TensorView a = operands.add_heads(o_a, "o_a");
  operands.add(lse_a, "lse_a");
  const TensorView b = operands.add_heads(o_b, "o_b");
  operands.add(lse_b, "lse_b");
  const TensorView merged = operands.add(o, "out");
  operands.add(lse, "lse");
  const ops::MergeAttention op{heads_of(a), size_of(a),      a.rank == 3, form_of(a),
                               form_of(b),  form_of(merged), lse_base2};
  host.launch(op, operands.views(), o_a);
}

}  // namespace kiln::python
