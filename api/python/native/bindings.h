// The parts of the module kiln._native, and the conversions that they share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kiln/graph.h"

namespace kiln::python {

namespace nb = nanobind;
using namespace nb::literals;

// For calls that may compile, wait for another process or log.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_graph(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_session(nb::module_& module);
void bind_torch(nb::module_& module);

using DimMap = std::map<std::string, std::int64_t>;

// The result refers to the names in `values`.
std::vector<Dim> to_dims(const DimMap& values);

// From a str or an os.PathLike.
std::string to_path(nb::handle path);

// The position of `name` among `choices`. Throws Error (invalid_argument), which names `argument`.
int choose(std::string_view argument, std::string_view name, List<std::string_view> choices);

// None, "top_left" or "bottom_right".
Causal to_causal(const std::optional<std::string>& corner);

}  // namespace kiln::python
