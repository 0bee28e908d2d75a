// Graphs with block-quantised outputs.
#include "test/support/quantized.h"

#include <numeric>
#include <utility>

#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln::test {
namespace {

using Extents = std::vector<std::int64_t>;

std::vector<Size> strides_of(const Extents& shape, char layout, std::int64_t pitch_multiple) {
  std::vector<std::size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == 'c') std::swap(order[0], order[1]);
  Extents strides(shape.size());
  std::int64_t stride = 1;
  for (const std::size_t axis : order) {
    strides[axis] = stride;
    stride = round_up(stride * shape[axis], pitch_multiple);
  }
  return {strides.begin(), strides.end()};
}

}  // namespace

Graph quantized_graph(const QuantizedSpec& spec) {
  Graph graph(fmt::format(
      "[{}] k={}{}{}{} in {}", join(spec.shape), spec.k, spec.dual ? " dual" : "", spec.kept ? " kept" : "",
      spec.epilogue ? " epilogue" : "", join(spec.blocks, " and ", [](const BlockSpec& one) {
        return fmt::format("[{}] {} {}", join(one.block), dtype_name(one.scale_dtype), one.layout);
      })));
  std::vector<Size> shape(spec.shape.begin(), spec.shape.end());
  if (spec.k > 0) shape.back() = spec.k;
  const Value x = graph.input("x", DType::bf16, shape);
  const auto gemm = [&](const char* name) {
    return graph.matmul(x, graph.input(name, DType::bf16, {spec.k, spec.shape.back()}, {1, spec.k}));
  };
  Value value = spec.k > 0 ? gemm("w") : x;
  if (spec.dual) {
    const Value gate = graph.silu(value);
    value = graph.mul(gate, spec.k > 0 ? gemm("up") : graph.input("up", DType::bf16, shape));
  }
  if (spec.epilogue) value = spec.epilogue(graph, value);
  if (spec.kept) graph.output("y", value, DType::bf16);

  for (std::size_t i = 0; i < spec.blocks.size(); ++i) {
    const BlockSpec& one = spec.blocks[i];
    Extents blocks;
    for (std::size_t axis = 0; axis < spec.shape.size(); ++axis)
      blocks.push_back(one.block[axis] == 0 ? 1 : ceil_div(spec.shape[axis], one.block[axis]));
    const auto [data, scales] = graph.quantize(value, one.block, one.dtype, one.scale_dtype);
    graph.output(fmt::format("data{}", i), data, one.dtype,
                 {.stride = strides_of(spec.shape, one.layout[0], 16)});
    graph.output(fmt::format("scales{}", i), scales, one.scale_dtype,
                 {.stride = strides_of(blocks, one.layout[1], 1)});
  }
  return graph;
}

}  // namespace kiln::test
