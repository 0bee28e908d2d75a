// Makes a graph's inputs: about normal, but valid where an op reads a tensor as lengths, offsets, pages or a
// scale.
#pragma once

#include <cstdint>
#include <vector>

#include "api/harness/trial.h"
#include "jit/reference/instance.h"

namespace kiln::harness {

struct Inputs {
  std::vector<reference::Tensor> tensors;  // dense, in binding order
  std::int64_t unused_bytes = 0;           // in slots of K and V that no sequence uses, which hold NaN
};

// For an instance that has none yet. Throws Error (invalid_argument) for given contents that do not fit the
// graph.
Inputs make_inputs(const reference::Instance& instance, const TrialOptions& options);

}  // namespace kiln::harness
