// Turns dequantize and quantize into tasks.
#include "jit/reference/scaling.h"

#include <algorithm>

#include "jit/graph/origins.h"
#include "reference/scaling.cuh"

namespace kiln::reference {
namespace {

// The depth after which FP8 tensor cores hand their sum over to f32, which is when a kernel can scale it.
constexpr std::int64_t promotion_depth = 128;

BlockArray in_blocks(const Array& array, const std::vector<std::int64_t>& block, bool swizzled = false) {
  BlockArray result{with_batch(array, static_cast<int>(block.size()) + (swizzled ? 1 : 0)), {}, swizzled};
  std::copy(block.begin(), block.end(), result.block);
  return result;
}

bool is_e8m0(const GraphDef& graph, ValueId scales) {
  const TensorDef* input = input_of(graph, scales);
  return (input != nullptr ? input->dtype : quantized_dtype(graph, scales)) == DType::e8m0;
}

// Whether `holds` is true of each dequantize between an operand and its data.
template <class Predicate>
bool all_scales(const GraphDef& graph, ValueId operand, Predicate holds) {
  if (!made_by<DequantizeOp>(graph, operand)) return true;
  const Node& node = *producer_of(graph, operand);
  return holds(node) && all_scales(graph, node.inputs[0], holds);
}

bool scales_whole_sums(const GraphDef& graph, const Node& product, int position) {
  return all_scales(graph, product.inputs[position], [&](const Node& node) {
    return std::get<DequantizeOp>(node.op).block.end()[-1 - position] % promotion_depth == 0;
  });
}

}  // namespace

void dequantize(Processor& processor, const DequantizeOp& op, const Array& data, const Array& scales,
                const Array& result) {
  const BlockArray blocks = in_blocks(scales, op.block, op.layout == ScaleLayout::swizzled);
  processor.run(Dequantize{data, blocks, result}, result.count());
}

void quantize(Processor& processor, const QuantizeOp& op, const Array& x, const Array& data,
              const Array& scales) {
  // A scalar is a block of one element.
  Tensor maxima{x.rank == 0 ? with_batch(x, 1) : x, nullptr};
  for (int axis = maxima.rank - 1; axis >= 0; --axis) {
    Extents shape = extents_of(maxima);
    const i64 block = x.rank == 0 || op.block[axis] == 0 ? shape[axis] : op.block[axis];
    shape[axis] = x.rank == 0 ? 1 : scales.shape[axis];
    const Tensor folded = allocate(processor, bounded_format, shape);
    processor.run(BlockMaximum{axis, block, maxima, folded}, folded.count());
    maxima = folded;
  }
  BlockArray blocks{maxima, {}, false};
  std::copy(op.block.begin(), op.block.end(), blocks.block);
  const bool exact = op.scale_dtype == DType::e8m0;
  processor.run(Quantize{format_of(op.dtype), exact, {}, blocks, scales}, scales.count());
  processor.run(Quantize{format_of(op.dtype), exact, x, blocks, data}, data.count());
}

Tensor as_scaled_factor(Processor& processor, const GraphDef& graph, const Node& product, int position,
                        DType operand_dtype, const Tensor& value) {
  const bool is_fp8 = dtype_bits(operand_dtype) == 8;
  if (is_fp8 && scales_whole_sums(graph, product, 0) && scales_whole_sums(graph, product, 1)) return value;
  const bool exact = all_scales(graph, product.inputs[position],
                                [&](const Node& node) { return is_e8m0(graph, node.inputs[1]); });
  Tensor loose = allocate(processor, bounded_format, extents_of(value));
  processor.run(AllowRounding{format_of(is_fp8 ? DType::bf16 : operand_dtype), exact, value, loose},
                value.count());
  return loose;
}

}  // namespace kiln::reference
