// Turns sdpa_backward into tasks.
#pragma once

#include <span>

#include "jit/graph/ops.h"
#include "jit/reference/arrays.h"
#include "reference/sequence.cuh"

namespace kiln::reference {

// `inputs` and `outputs` stand as in the op's node. The 16-bit operands have been rounded.
void compute_gradients(Processor& processor, const AttentionOp& op, std::span<const Sequence> sequences,
                       std::span<const Tensor> inputs, std::span<const Array> outputs);

}  // namespace kiln::reference
