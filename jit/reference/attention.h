// Evaluates attention and its backward pass.
#pragma once

#include <span>

#include "jit/reference/sequences.h"

namespace kiln::reference {

// In both, `inputs` and `outputs` stand as in the op's node, and computed operands have been rounded.

// Gives each row's largest probability, in place of the last output. `weights` is the dtype in which a kernel
// multiplies the probabilities by V.
Tensor compute_attention(Processor& processor, const AttentionOp& op, DType weights,
                         const AttentionSequences& sequences, std::span<const Tensor> inputs,
                         std::span<const Array> outputs);

void compute_gradients(Processor& processor, const AttentionOp& op, const AttentionSequences& sequences,
                       std::span<const Tensor> inputs, std::span<const Array> outputs);

}  // namespace kiln::reference
