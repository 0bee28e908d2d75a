// The rule for the strides of the [tokens, heads, dim] tensors that sdpa_backward reads and writes.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "jit/graph/graph_def.h"
#include "jit/graph/layout.h"

namespace kiln {

// Whether the rule binds an input, or an output, that holds this value.
bool has_packed_strides(const Dataflow& graph, ValueId value, bool is_output);

// The part of the rule that a tensor breaks, in words, or an empty string. Without `symbols`, only fixed
// strides can break it.
std::string packed_stride_fault(const Layout& layout, int align, std::span<const std::int64_t> symbols = {});

}  // namespace kiln
