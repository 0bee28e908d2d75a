// The launches behind kiln.torch.attention and merge_attention.
#include <vector>

#include "api/python/native/bindings.h"
#include "api/python/native/torch_ops.h"
#include "api/standard/attention.h"

namespace kiln::python {
namespace {

using standard::Form;
using standard::form_of;

std::int64_t heads_of(const TensorView& view) { return view.shape.at(view.rank - 2); }
std::int64_t size_of(const TensorView& view) { return view.shape.at(view.rank - 1); }

// What the copy engine needs of a tensor of heads.
bool suits_kernels(const TensorView& view) {
  return form_of(view) == Form{view.dtype, view.rank - 1, Form::full_align};
}

// Gathers one launch's tensors in binding order, and holds the copies that it had to make.
class Operands {
 public:
  explicit Operands(TorchHost& host) : host_(host) { views_.reserve(16); }

  TensorView add(nb::handle tensor, std::string_view name) {
    return views_.emplace_back(host_.view(tensor, name));
  }

  TensorView add_heads(nb::handle tensor, std::string_view name) {
    return suits_kernels(add(tensor, name)) ? views_.back() : replace_with_copy(tensor, name);
  }

  std::optional<TensorView> add_side(nb::handle tensor, std::string_view name) {
    if (tensor.is_none()) return std::nullopt;
    const TensorView view = add(tensor, name);
    const bool strided = view.rank > 0 && size_of(view) > 1 && view.stride[view.rank - 1] != 1;
    return strided ? replace_with_copy(tensor, name) : view;
  }

  bool add_scale(nb::handle tensor, std::string_view name) {
    if (tensor.is_none()) return false;
    const TensorView view = add(tensor, name);
    if (view.rank == 0) views_.back() = TensorView(view.data, view.dtype, {1}, {}, view.device);
    return true;
  }

  List<TensorView> views() const { return views_; }

 private:
  TensorView replace_with_copy(nb::handle tensor, std::string_view name) {
    const nb::object fresh = tensor.attr("new_empty")(tensor.attr("shape"));
    return views_.back() = host_.view(copies_.emplace_back(fresh.attr("copy_")(tensor)), name);
  }

  TorchHost& host_;
  std::vector<TensorView> views_;
  std::vector<nb::object> copies_;
};

}  // namespace

bool attention(TorchHost& host, nb::handle q, nb::handle k, nb::handle v, const nb::list& sides,
               const std::optional<std::string>& causal, std::int64_t window_left, std::int64_t window_right,
               std::optional<double> scale, double softcap, bool lse_base2, const nb::list& results,
               bool callers_out) {
  Operands operands(host);
  const TensorView queries = operands.add_heads(q, "q");
  const TensorView keys = operands.add_heads(k, "k");
  const TensorView values = operands.add_heads(v, "v");
  standard::Attention op{.heads = heads_of(queries),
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
                         .lse_base2 = lse_base2};

  op.packed_queries = operands.add_side(sides[0], "cu_seqlens_q").has_value();
  op.packed_keys = operands.add_side(sides[1], "cu_seqlens_kv").has_value();
  op.key_lengths = operands.add_side(sides[2], "seqlens_kv").has_value();
  if (operands.add_side(sides[3], "page_table")) op.page_size = keys.shape[1];
  if (const auto sinks = operands.add_side(sides[4], "sinks")) op.sinks = sinks->dtype;
  op.q_scale = operands.add_scale(sides[5], "q_scale");
  op.k_scale = operands.add_scale(sides[6], "k_scale");
  op.v_scale = operands.add_scale(sides[7], "v_scale");

  const TensorView o = host.view(results[0], "out");
  if (callers_out && !(suits_kernels(o) && can_fill(o, operands.views()))) return false;
  op.o = form_of(operands.add(results[0], "out"));
  op.lse = operands.add_side(results[1], "lse").has_value();
  op.amax = operands.add_side(results[2], "o_amax") && operands.add_side(results[3], "probability_amax");
  host.launch(op, operands.views(), q);
  if (callers_out) host.mark_written(results[0]);
  return true;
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
  const standard::MergeAttention op{heads_of(a), size_of(a),      a.rank == 3, form_of(a),
                                    form_of(b),  form_of(merged), lse_base2};
  host.launch(op, operands.views(), o_a);
}

}  // namespace kiln::python
