// Makes a graph's inputs: about normal, valid where an op reads indices, and NaN where no kernel may read.
#pragma once

#include <cstdint>
#include <vector>

#include "jit/reference/arrays.h"
#include "jit/reference/trial_options.h"

namespace kiln::reference {

struct Inputs {
  std::vector<Tensor> tensors;    // dense, in binding order
  std::int64_t unused_bytes = 0;  // in attention's rows that no sequence uses, which hold NaN
};

// For an instance that has none yet. Throws Error (invalid_argument) for given contents that do not fit the
// graph.
Inputs make_inputs(const Instance& instance, const TrialOptions& options);

}  // namespace kiln::reference
