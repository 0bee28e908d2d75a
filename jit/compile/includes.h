// Finds the headers that a kernel's source uses.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernel_src/embedded.h"

namespace kiln {

// Those of `headers` that `source` names in an #include "path", at any depth, each once. The compiler is
// given these alone, so a header that this misses fails to compile and cannot slip past a kernel's key.
std::vector<EmbeddedHeader> included_headers(std::string_view source,
                                             std::span<const EmbeddedHeader> headers);

}  // namespace kiln
