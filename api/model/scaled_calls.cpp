// Makes up a product's tensors, each compact, and reads the op off them as kiln.torch does.
#include "api/model/scaled_calls.h"

#include "api/standard/recipes.h"
#include "jit/graph/scale_shape.h"

namespace kiln::model {
namespace {

using Extents = std::vector<std::int64_t>;
using enum WeightFormat::Recipe;

TensorView tensor(DType dtype, const Extents& shape) { return {nullptr, dtype, shape}; }

// 0 is the whole axis.
Extents block_of_rows(const Product& product) {
  const WeightFormat::Recipe recipe = product.format.recipe;
  return {recipe == fp8_by_tensor ? 0 : 1, recipe == fp8_by_block ? 128 : 0};
}

Extents block_of_weights(const Product& product) {
  if (product.format.recipe == mxfp4) return {1, 32};
  return product.format.recipe == fp8_by_block ? Extents{128, 128} : block_of_rows(product);
}

TensorView scales(DType dtype, const Extents& data, const Extents& block) {
  return tensor(dtype, scale_shape(data, block));
}

}  // namespace

bool has_fp8_rows(const Product& product) {
  return product.format.recipe != none && product.format.recipe != mxfp4;
}

standard::ScaledLinear scaled_op(const Product& product, DType dtype, std::int64_t rows) {
  const bool is_fp8 = has_fp8_rows(product), is_fp4 = product.format.recipe == mxfp4;
  Extents weights{product.gated ? 2 * product.n : product.n, product.k};
  if (product.groups > 0) weights.insert(weights.begin(), product.groups);
  const DType row_dtype = is_fp8 ? DType::e4m3 : dtype;

  standard::ScaledTensors tensors{.x = tensor(row_dtype, {rows, product.k}),
                                  .w = tensor(is_fp4 ? DType::e2m1 : row_dtype, weights),
                                  .y = tensor(dtype, {rows, product.n}),
                                  .activation = product.activation,
                                  .gated = product.gated};
  if (is_fp8) tensors.x_scales = {scales(DType::f32, {rows, product.k}, block_of_rows(product))};
  if (is_fp8 || is_fp4)
    tensors.w_scales = {scales(is_fp4 ? DType::e8m0 : DType::f32, weights, block_of_weights(product))};
  if (product.bias) tensors.bias = tensor(dtype, {weights.begin(), weights.end() - 1});
  if (product.groups > 0) tensors.offsets = tensor(DType::i32, {product.groups + 1});
  return standard::read_call(tensors).op;
}

standard::Quantize quantize_op(const Product& product, DType dtype, std::int64_t rows) {
  const Extents shape{rows, product.k}, block = block_of_rows(product);
  return {product.k, block, standard::form_of(tensor(dtype, shape)),
          standard::form_of(tensor(DType::e4m3, shape)), standard::form_of(scales(DType::f32, shape, block))};
}

}  // namespace kiln::model
