// What a forward pass would have saved for an sdpa_backward node.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"

namespace kiln::harness {

// O and LSE from the reference, not yet rounded. `inputs` are the graph's, in binding order.
std::vector<reference::Tensor> saved_results(reference::Processor& processor, const GraphDef& graph,
                                             const Node& backward, std::span<const std::int64_t> symbols,
                                             std::span<const reference::Tensor> inputs);

}  // namespace kiln::harness
