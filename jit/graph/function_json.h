// The "functions" of a graph file.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/graph/json_field.h"

namespace kiln {

// `path` is that of the graph's file. Without it, no function may name a file.
std::vector<DeviceFunction> read_functions(const JsonField& functions,
                                           const std::optional<std::string>& path);

// A member of the object for each function, with its code inline.
std::vector<std::string> write_functions(const Dataflow& graph);

}  // namespace kiln
