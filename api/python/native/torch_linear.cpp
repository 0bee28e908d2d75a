// The launches behind kiln.torch.linear and gated_linear.
#include <algorithm>
#include <array>

#include "api/python/native/torch_ops.h"

namespace kiln::python {
namespace {

using ops::form_of;

TensorView transposed(TensorView matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.stride[0], matrix.stride[1]);
  return matrix;
}

// Follows PyTorch's setting, which `allow_tf32` and set_float32_matmul_precision() change too.
Precision precision_of(const TensorView& operand) {
  if (operand.dtype != DType::f32) return Precision::f32;
  const nb::object setting =
      nb::module_::import_("torch.backends.cuda").attr("matmul").attr("fp32_precision");
  return setting.equal(nb::str("tf32")) ? Precision::tf32 : Precision::f32;
}

// Gathers one launch's tensors in binding order, without the heap.
class LinearCall {
 public:
  LinearCall(const TensorView& x, const TensorView& w, const Activation& activation, bool constant) {
    op_.n = w.shape[0];
    op_.k = w.shape[1];
    op_.x = add(x);
    op_.w = add(transposed(w));
    op_.activation = activation.value_or("");
    op_.constant_weights = constant;
    op_.precision = precision_of(w);
  }

  void add_up_weights(const TensorView& w_up) { op_.w_up = add(transposed(w_up)); }
  void add_bias(const TensorView& bias) { op_.bias = add(bias); }
  void add_residual(const TensorView& residual) { op_.residual = add(residual); }
  void add_preactivation(const TensorView& preactivation) { op_.preactivation = add(preactivation); }
  void add_up(const TensorView& up) { op_.up = add(up); }

  // Returns whether the kernels can write it there.
  bool add_result(const TensorView& y) {
    const TensorView& latest = views_[count_ - 1];
    op_.in_place = op_.residual && y.data != nullptr && y.data == latest.data && y.stride == latest.stride;
    const bool writable = can_fill(y, {views_.data(), op_.in_place ? count_ - 1 : count_});
    op_.y = add(y);
    return writable;
  }

  void launch(TorchHost& host, nb::handle like) const { host.launch(op_, {views_.data(), count_}, like); }

 private:
  ops::Form add(const TensorView& view) { return form_of(views_[count_++] = view); }

  ops::Linear op_{};
  std::array<TensorView, 8> views_;
  std::size_t count_ = 0;
};

}  // namespace

nb::object try_linear(TorchHost& host, nb::handle x, nb::handle w, nb::handle w_up, nb::handle bias,
                      const Activation& activation, nb::handle residual, nb::handle out,
                      nb::handle constant) {
  if (!nb::isinstance<nb::bool_>(constant)) return nb::none();
  if (x.is_none() || w.is_none() || !host.is_plain({x, w, w_up, bias, residual, out}) ||
      host.is_autocasting())
    return nb::none();
  if (host.needs_gradient({x, w, w_up, bias, residual, out})) return nb::borrow(Py_NotImplemented);
  std::optional<TensorView> rows = host.try_view(x);
  const std::optional<TensorView> weights = host.try_view(w);
  if (!rows || !weights || rows->rank == 0 || weights->rank != 2) return nb::none();

  const DType dtype = weights->dtype;
  const auto fits = [&](const std::optional<TensorView>& view, List<std::int64_t> shape) {
    return view && view->dtype == dtype && view->device == weights->device &&
           std::equal(shape.begin(), shape.end(), view->shape.begin(), view->shape.begin() + view->rank);
  };
  auto extents = rows->shape;
  const std::span shape(extents.data(), rows->rank);
  shape.back() = weights->shape[1];
  const bool is_float = dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f32;
  if (!is_float || !fits(rows, shape) || !flatten(*rows, 2)) return nb::none();
  shape.back() = weights->shape[0];

  LinearCall call(*rows, *weights, activation, constant.is(Py_True));
  if (!w_up.is_none()) {
    const std::optional<TensorView> view = host.try_view(w_up);
    if (!fits(view, {weights->shape[0], weights->shape[1]})) return nb::none();
    call.add_up_weights(*view);
  }
  if (!bias.is_none()) {
    const std::optional<TensorView> view = host.try_view(bias);
    if (!fits(view, {shape.back()})) return nb::none();
    call.add_bias(*view);
  }
  if (!residual.is_none()) {
    std::optional<TensorView> view = host.try_view(residual);
    if (!fits(view, shape) || !flatten(*view, 2)) return nb::none();
    call.add_residual(*view);
  }
  nb::object y = out.is_none() ? host.new_empty(x, shape) : nb::borrow(out);
  std::optional<TensorView> result = host.try_view(y);
  if (!fits(result, shape) || !flatten(*result, 2) || !call.add_result(*result)) return nb::none();

  call.launch(host, x);
  if (!out.is_none()) host.mark_written(out);
  return y;
}

void linear(TorchHost& host, nb::handle x, nb::handle w, nb::handle w_up, nb::handle bias,
            const Activation& activation, nb::handle residual, bool constant, nb::handle y,
            nb::handle preactivation, nb::handle up) {
  Flattener rows(host);
  LinearCall call(rows.view(x, "x"), host.view(w, "w"), activation, constant);
  if (!w_up.is_none()) call.add_up_weights(host.view(w_up, "w_up"));
  if (!bias.is_none()) call.add_bias(host.view(bias, "bias"));
  if (!residual.is_none()) call.add_residual(rows.view(residual, "residual"));
  call.add_result(rows.view(y, "out"));
  if (!preactivation.is_none()) call.add_preactivation(rows.view(preactivation, "preactivation"));
  if (!up.is_none()) call.add_up(rows.view(up, "up"));
  call.launch(host, x);
}

void weight_gradient(TorchHost& host, nb::handle dy, nb::handle x, nb::handle dw) {
  Flattener rows(host);
  const TensorView views[] = {transposed(rows.view(dy, "dy")), rows.view(x, "x"), host.view(dw, "dw")};
  const ops::WeightGradient op{views[2].shape[0], views[2].shape[1], form_of(views[0]),
                               form_of(views[1]), form_of(views[2]), precision_of(views[0])};
  host.launch(op, views, x);
}

}  // namespace kiln::python
