// The launches behind kiln.torch.scaled_linear, grouped_linear and quantize.
#include "api/ops/recipes.h"
#include "api/python/native/torch_ops.h"

namespace kiln::python {
namespace {

using ops::form_of;

std::vector<TensorView> scale_views(const TorchHost& host, const nb::list& scales, std::string_view name) {
  std::vector<TensorView> views;
  for (const nb::handle tensor : scales) views.push_back(host.narrow_view(tensor, name, DType::e8m0));
  return views;
}

}  // namespace

std::optional<std::string_view> scaled_linear(TorchHost& host, nb::handle x, nb::handle w,
                                              const nb::list& x_scales, const nb::list& w_scales,
                                              const Recipes& recipes, nb::handle bias, nb::handle offsets,
                                              const Activation& activation, bool gated, nb::handle y) {
  const auto optional_view = [&](nb::handle tensor, std::string_view name) {
    return tensor.is_none() ? std::nullopt : std::optional(host.view(tensor, name));
  };
  const ops::ScaledTensors tensors{.x = host.narrow_view(x, "x", DType::e2m1),
                                   .w = host.narrow_view(w, "w", DType::e2m1),
                                   .y = host.view(y, "out"),
                                   .x_scales = scale_views(host, x_scales, "x_scale"),
                                   .w_scales = scale_views(host, w_scales, "w_scale"),
                                   .bias = optional_view(bias, "bias"),
                                   .offsets = optional_view(offsets, "offsets"),
                                   .activation = activation.value_or(""),
                                   .gated = gated,
                                   .x_recipe = std::get<0>(recipes).value_or(""),
                                   .w_recipe = std::get<1>(recipes).value_or("")};
  if (const auto recipe = ops::straddling_recipe(tensors)) return recipe;
  const ops::ScaledCall call = ops::read_call(tensors);
  host.launch(call.op, call.views, y);
  return std::nullopt;
}

void grouped_gradient(TorchHost& host, nb::handle dy_transposed, nb::handle x, nb::handle offsets,
                      nb::handle dw) {
  const TensorView views[] = {host.view(dy_transposed, "dy"), host.view(x, "x"),
                              host.view(offsets, "offsets"), host.view(dw, "dw")};
  const auto& shape = views[3].shape;
  host.launch(ops::GroupedGradient{shape[1], shape[2], shape[0], form_of(views[0]), form_of(views[1]),
                                   form_of(views[3])},
              views, x);
}

void quantize(TorchHost& host, nb::handle x, const std::vector<std::int64_t>& block, nb::handle data,
              nb::handle scales) {
  const TensorView views[] = {host.view(x, "x"), host.view(data, "data"), host.view(scales, "scales")};
  host.launch(ops::Quantize{views[0].shape[views[0].rank - 1], block, form_of(views[0]), form_of(views[1]),
                            form_of(views[2])},
              views, x);
}

}  // namespace kiln::python
