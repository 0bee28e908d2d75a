// The module kiln._native: its entry point, its errors and its shared conversions.
#include <algorithm>

#include "api/python/native/bindings.h"
#include "jit/support/fail.h"
#include "jit/support/libraries.h"
#include "jit/support/text.h"
#include "kiln/session.h"

namespace kiln::python {

std::vector<Dim> to_dims(const DimMap& values) {
  std::vector<Dim> dims;
  dims.reserve(values.size());
  for (const auto& [symbol, value] : values) dims.push_back({symbol, value});
  return dims;
}

std::string to_path(nb::handle path) {
  const nb::bytes encoded(nb::module_::import_("os").attr("fsencode")(path));
  return {encoded.c_str(), encoded.size()};
}

int choose(std::string_view argument, std::string_view name, List<std::string_view> choices) {
  const auto found = std::find(choices.begin(), choices.end(), name);
  if (found == choices.end())
    fail(ErrorCode::invalid_argument, "{}: {} is not one of {}", argument, quote(name), join(choices));
  return static_cast<int>(found - choices.begin());
}

Causal to_causal(const std::optional<std::string>& corner) {
  if (!corner) return Causal::none;
  const bool top_left = choose("causal", *corner, {"top_left", "bottom_right"}) == 0;
  return top_left ? Causal::top_left : Causal::bottom_right;
}

namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // The message may quote a path or a file that is not UTF-8.
    const nb::object raised =
        nb::module_::import_("kiln._errors")
            .attr("from_native")(static_cast<int>(error.code()), nb::bytes(error.what()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace
}  // namespace kiln::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind declares the parameter.
NB_MODULE(_native, module) {
  using namespace kiln::python;
  // Plans that a program keeps in globals are alive at exit, and are no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  module.attr("version") = kiln::version();
  bind_graph(module);
  bind_plan(module);
  bind_session(module);
  bind_torch(module);
  module.def("add_library_folder", [](nb::handle folder) { kiln::add_library_folder(to_path(folder)); });
}
