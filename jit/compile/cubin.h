// Reads what a cubin says about its kernel's parameters.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace kiln {

// The size of each parameter of `entry`, in order. The layout is undocumented, so any bytes are safe to pass,
// and those that are not understood give nothing.
std::optional<std::vector<int>> parameter_sizes(std::string_view cubin, std::string_view entry);

}  // namespace kiln
