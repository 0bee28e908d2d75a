// Counts the arithmetic of a problem, for rates in TFLOP/s.
#pragma once

#include <optional>

#include "jit/graph/problem.h"
#include "jit/launch/formula.h"

namespace kiln {

// The multiplications and additions of its GEMMs and attention. Nothing if it has neither, or if their
// number depends on lengths or offsets that are data.
std::optional<double> count_operations(const Problem& problem, Values sizes);

}  // namespace kiln
