// Calls of users' device functions, and their definitions in a graph file.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/graph/json_field.h"

namespace kiln {

inline constexpr std::size_t max_functions = 16;
inline constexpr std::size_t max_function_operands = 8;
// Of all a graph's functions together. However they are escaped, they then fit in a graph file.
inline constexpr std::size_t max_function_bytes = 128 << 10;

// Within a graph, a name stands for one function and one number of operands.
struct CalledFunction : DeviceFunction {
  std::size_t operands;
  bool is_heavy = false;  // too long to inline, as the compiler finds out
};

// Each once, in the order of their first calls.
std::vector<CalledFunction> called_functions(const Dataflow& graph);

// `path` is that of the graph's file. Without it, no function may name a file.
std::vector<DeviceFunction> read_functions(const JsonField& functions,
                                           const std::optional<std::string>& path);

// A member of the object for each function, with its code inline.
std::vector<std::string> write_functions(const Dataflow& graph);

}  // namespace kiln
