// kiln._native.TorchHost, which only kiln.torch uses.
#include <algorithm>

#include "api/python/native/bindings.h"
#include "api/python/native/torch_ops.h"
#include "api/session/access.h"

namespace kiln::python {
namespace {

bool is_plain(const TorchHost& host, const std::vector<nb::handle>& tensors) {
  const auto has_memory = [&](nb::handle tensor) { return tensor.is_none() || host.has_memory(tensor); };
  return host.is_plain(tensors) && std::all_of(tensors.begin(), tensors.end(), has_memory);
}

bool is_eager(const TorchHost& host, const std::vector<nb::handle>& tensors) {
  return is_plain(host, tensors) && host.is_unobserved(tensors);
}

enum class Route { dispatcher, autograd, launch };

// Of a call with these arguments, of any types.
Route route(const TorchHost& host, const nb::tuple& arguments) {
  std::vector<nb::handle> tensors;
  tensors.reserve(arguments.size());
  for (const nb::handle argument : arguments) {
    if (host.is_tensor(argument)) tensors.push_back(argument);
    if (!nb::isinstance<nb::list>(argument)) continue;
    // An autograd.Function would not notice that a tensor in a list needs a gradient.
    const auto listed = nb::cast<std::vector<nb::handle>>(argument);
    if (!is_plain(host, listed) || host.needs_gradient(listed)) return Route::dispatcher;
  }
  if (!is_plain(host, tensors)) return Route::dispatcher;
  return host.needs_gradient(tensors) ? Route::autograd : Route::launch;
}

// `ranks` has that of each tensor in the graph.
void run_formula(TorchHost& host, std::string key, const nb::tuple& tensors, const nb::bytes& ranks,
                 nb::handle build) {
  Flattener flattener(host);
  Formula formula{std::move(key)};
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  formula.forms.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const int rank = static_cast<const std::uint8_t*>(ranks.data())[formula.forms.size()];
    std::optional<ops::Form>& form = formula.forms.emplace_back();
    if (tensor.is_none()) continue;
    const TensorView& view = views.emplace_back(flattener.view(tensor, "a tensor", rank));
    // One plan serves a column of numbers at any address and length.
    form =
        view.shape.at(view.rank - 1) == 1 ? ops::by_element(view.dtype, view.rank - 1) : ops::form_of(view);
  }
  host.launch(std::move(formula), views, tensors[0], build);
}

}  // namespace

void bind_torch(nb::module_& module) {
  nb::class_<ops::Form>(module, "Form")
      .def_prop_ro("dtype", [](const ops::Form& form) { return dtype_name(form.dtype); })
      .def_ro("unit_axis", &ops::Form::unit_axis)
      .def_ro("align", &ops::Form::align);
  const auto optional = nb::arg().none();
  const auto required = nb::arg();
  nb::class_<TorchHost>(module, "TorchHost")
      .def(nb::init<>())
      .def("session", &TorchHost::session, nb::rv_policy::copy)
      .def("set_session", &TorchHost::set_session)
      .def("warming_session", &TorchHost::warming_session)
      .def_static("has_wgmma",
                  [](const Session& session) { return SessionAccess::gpu(session).has(Feature::wgmma); })
      .def("set_constraints", &TorchHost::set_constraints)
      .def("start_recording", &TorchHost::start_recording)
      .def("stop_recording", &TorchHost::stop_recording)
      .def("route", [](const TorchHost& host,
                       const nb::tuple& arguments) { return static_cast<int>(route(host, arguments)); })
      .def("is_eager", is_eager)
      .def("try_linear", try_linear, optional, optional, optional, optional, optional, optional, optional,
           optional)
      .def("linear", linear, required, required, optional, optional, optional, optional, required, required,
           optional, optional)
      .def("run_formula", run_formula)
      .def("weight_gradient", weight_gradient)
      .def("scaled_linear", scaled_linear, required, required, required, required, required, optional,
           optional, optional, required, required)
      .def("grouped_gradient", grouped_gradient)
      .def("quantize", quantize)
      .def("attention", attention)
      .def("attention_backward", attention_backward)
      .def("merge_attention", merge_attention);
}

}  // namespace kiln::python
