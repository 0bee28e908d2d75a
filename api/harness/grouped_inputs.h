// The offsets or counts of a grouped product, and the inputs that they leave unused.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "api/harness/trial.h"
#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"

namespace kiln::harness {

// `symbols` gives the value of each symbol.
std::vector<double> make_offsets(const GraphDef& graph, const Node& product,
                                 std::span<const std::int64_t> symbols, GroupSizes sizes,
                                 std::mt19937_64& random);

// Puts NaN in the data and the scales that belong to no group, unless another op reads them. `inputs` are
// dense and in binding order.
void poison_spare_lines(reference::Processor& processor, const GraphDef& graph, const Node& product,
                        std::span<const std::int64_t> symbols, std::span<const reference::Tensor> inputs);

}  // namespace kiln::harness
