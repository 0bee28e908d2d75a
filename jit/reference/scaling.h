// Evaluates dequantize and quantize.
#pragma once

#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"

namespace kiln::reference {

void dequantize(Processor& processor, const DequantizeOp& op, const Array& data, const Array& scales,
                const Array& result);

void quantize(Processor& processor, const QuantizeOp& op, const Array& x, const Array& data,
              const Array& scales);

// The dequantized operand of a product node at `position`, with the rounding that a kernel may give it.
Tensor as_scaled_factor(Processor& processor, const GraphDef& graph, const Node& product, int position,
                        DType operand_dtype, const Tensor& value);

}  // namespace kiln::reference
