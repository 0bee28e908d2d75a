// Evaluates views, by copying.
#pragma once

#include "jit/reference/arrays.h"

namespace kiln::reference {

// The inputs and the result are dense. That of a strided view keeps its input's format.
Tensor evaluate_view(const Instance& instance, const Node& view, const std::vector<Tensor>& inputs);

}  // namespace kiln::reference
