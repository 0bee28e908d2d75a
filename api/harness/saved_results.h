// What a forward pass would have saved for an sdpa_backward node.
#pragma once

#include <vector>

#include "jit/reference/instance.h"

namespace kiln::harness {

// O and LSE from the reference, not yet rounded.
std::vector<reference::Tensor> saved_results(const reference::Instance& instance, const Node& backward);

}  // namespace kiln::harness
