// The calls of kiln.torch for a product with experts or quantised weights, on tensors as checkpoints have
// them.
#pragma once

#include <cstdint>

#include "api/model/products.h"
#include "api/standard/scaled_linear.h"

namespace kiln::model {

// Whether the rows are quantised before the product.
bool has_fp8_rows(const Product& product);

// `dtype` is that of the activations.
standard::ScaledLinear scaled_op(const Product& product, DType dtype, std::int64_t rows);
standard::Quantize quantize_op(const Product& product, DType dtype, std::int64_t rows);

}  // namespace kiln::model
