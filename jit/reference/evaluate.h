// Evaluates a graph in float64, with a bound on the error that a correct kernel may have in each element.
#pragma once

#include <vector>

#include "jit/reference/arrays.h"

namespace kiln::reference {

// The graph's outputs in binding order, not yet rounded to their dtypes.
// Throws Error (invalid_argument) for lengths, offsets or a page table that are not valid.
// `p_in_f16` holds FP8 attention to the tighter bound of a kernel that keeps P in f16.
std::vector<Tensor> evaluate(const Instance& instance, bool p_in_f16 = false);

}  // namespace kiln::reference
