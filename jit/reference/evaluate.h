// Evaluates a graph in float64, with a bound on the error that a correct kernel may have in each element.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"

namespace kiln::reference {

// `symbols` gives the value of each of the graph's symbols.
Extents extents_at(std::span<const Expr> sizes, std::span<const std::int64_t> symbols);

// Takes the graph's inputs and gives its outputs, not yet rounded to their dtypes, both in binding order.
// Throws Error (invalid_argument) for lengths, offsets or a page table that are not valid.
// `wide_weights` holds FP8 attention to the tighter bound of a kernel that keeps its weights in f16.
std::vector<Tensor> evaluate(Processor& processor, const GraphDef& graph,
                             std::span<const std::int64_t> symbols, std::span<const Tensor> inputs,
                             bool wide_weights = false);

}  // namespace kiln::reference
