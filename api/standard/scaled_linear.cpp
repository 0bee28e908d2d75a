// The graphs of layers with scaled operands or with experts, and of quantising.
#include "api/standard/scaled_linear.h"

#include "jit/support/math.h"

namespace kiln::standard {
namespace {

using Sizes = std::vector<Size>;

// A symbolic extent gives `symbol` for the quotient.
Size count_blocks(const Size& extent, std::int64_t block, const std::string& symbol) {
  if (block <= 1) return block == 0 ? 1 : extent;
  const auto* number = std::get_if<std::int64_t>(&extent.value);
  return number != nullptr ? Size(ceil_div(*number, block)) : Size(symbol);
}

Sizes scale_shape(const Sizes& data, const Scaling& scaling, const std::string& name) {
  const std::string symbol = name + "_blocks";
  Sizes shape;
  for (const std::int64_t block : scaling.block)
    shape.push_back(count_blocks(data[shape.size()], block, symbol));
  if (scaling.layout == ScaleLayout::linear) return shape;
  if (scaling.block.back() == 1) std::swap(shape.end()[-2], shape.back());
  shape.end()[-2] = count_blocks(shape.end()[-2], 128, symbol);
  shape.back() = count_blocks(shape.back(), 4, symbol);
  shape.emplace_back(512);
  return shape;
}

Value declare_factor(Graph& graph, const std::string& name, const Factor& factor, const Sizes& shape) {
  Value value = declare_input(graph, name, factor.data, shape);
  std::string scale_name = name;
  for (const Scaling& scaling : factor.scales) {
    scale_name += "_scale";
    const Value scales =
        declare_input(graph, scale_name, scaling.form, scale_shape(shape, scaling, scale_name));
    value = graph.dequantize(value, scales, scaling.block, scaling.layout);
  }
  return value;
}

Value declare_offsets(Graph& graph, std::int64_t entries) {
  return declare_input(graph, "offsets", {DType::i32, 0, sizeof(std::int32_t)}, {entries});
}

}  // namespace

Graph ScaledLinear::graph() const {
  Graph result(groups > 0 ? "grouped_linear" : "scaled_linear");
  const auto stacked = [&](bool has_groups, const Size& rows, const Size& columns) {
    return has_groups ? Sizes{groups, rows, columns} : Sizes{rows, columns};
  };
  const Value rows = declare_factor(result, "x", x, stacked(masked, "m", k));
  std::optional<Value> offsets;
  if (groups > 0) offsets = declare_offsets(result, masked ? groups : groups + 1);

  const auto project = [&](const Projection& projection, const std::string& suffix) {
    const Value w = declare_factor(result, "w" + suffix, projection.w, stacked(groups > 0, k, n));
    std::optional<Value> bias;
    if (projection.bias)
      bias =
          declare_input(result, "bias" + suffix, *projection.bias, groups > 0 ? Sizes{groups, n} : Sizes{n});
    if (offsets) return result.grouped_matmul(rows, w, *offsets, bias);
    const Value product = result.matmul(rows, w);
    return bias ? result.add(product, *bias) : product;
  };
  Value value = project(projections.front(), "");
  if (!activation.empty()) value = result.pointwise(activation, {value});
  if (projections.size() > 1) value = result.mul(value, project(projections.back(), "_up"));
  declare_output(result, "out", value, y, stacked(masked, "m", n));
  return result;
}

Graph GroupedGradient::graph() const {
  Graph result("grouped_gradient");
  const Value left = declare_input(result, "dy", dy, {n, "m"});
  const Value right = declare_input(result, "x", x, {"m", k});
  const Value offsets = declare_offsets(result, groups + 1);
  declare_output(result, "dw", result.grouped_matmul(left, right, offsets), dw, {groups, n, k});
  return result;
}

Graph Quantize::graph() const {
  Graph result("quantize");
  const Sizes shape = block.size() == 3 ? Sizes{"batch", "m", k} : Sizes{"m", k};
  const Quantized quantized =
      result.quantize(declare_input(result, "x", x, shape), block, data.dtype, scales.dtype);
  declare_output(result, "data", quantized.data, data, shape);
  declare_output(result, "scales", quantized.scales, scales, shape);
  return result;
}

}  // namespace kiln::standard
