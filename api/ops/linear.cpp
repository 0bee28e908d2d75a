// The graphs of linear layers, plain, scaled or grouped. All who build them here get the same keys.
#include "api/ops/linear.h"
#include "jit/graph/expr.h"
#include "jit/graph/ops/scaling.h"

namespace kiln::ops {

Graph Linear::graph() const {
  Graph result(w_up ? "gated_linear" : "linear");
  const Value rows = declare_input(result, "x", x, {"m", k});
  const auto gemm = [&](std::string_view name, const Form& weights) {
    return result.matmul(rows, declare_input(result, name, weights, {k, n}, constant_weights), precision);
  };
  Value sum = gemm(w_up ? "w_gate" : "w", w);
  const std::optional<Value> second = w_up ? std::optional(gemm("w_up", *w_up)) : std::nullopt;
  if (bias) sum = result.add(sum, declare_input(result, "bias", *bias, {n}));
  Value value = activation.empty() ? sum : result.pointwise(activation, {sum});
  if (second) value = result.mul(value, *second);
  if (residual) value = result.add(value, declare_input(result, "residual", *residual, {"m", n}));

  if (in_place) {
    result.output("out", value, y.dtype, {.alias = "residual"});
  } else {
    declare_output(result, "out", value, y, {"m", n});
  }
  if (preactivation) declare_output(result, "preactivation", sum, *preactivation, {"m", n});
  if (up) declare_output(result, "up", second.value(), *up, {"m", n});
  return result;
}

Graph WeightGradient::graph() const {
  Graph result("weight_gradient");
  const Value left = declare_input(result, "dy", dy, {n, "m"});
  const Value right = declare_input(result, "x", x, {"m", k});
  declare_output(result, "dw", result.matmul(left, right, precision), dw, {n, k});
  return result;
}

namespace {

using Sizes = std::vector<Size>;

// An input cannot be declared with a quotient of a symbol, so `quotient` stands for it.
Sizes sizes_of_scales(const Sizes& data, const Scaling& scaling, const Size& quotient) {
  if (scaling.block.empty()) return {};
  Shape shape;  // variable i is the symbol on axis i
  for (const Size& size : data) {
    const auto* number = std::get_if<std::int64_t>(&size.value);
    shape.push_back(number != nullptr ? *number : Expr::variable(static_cast<int>(shape.size())));
  }
  Sizes sizes;
  for (const Expr& extent : scale_shape(shape, scaling.block, scaling.layout)) {
    const auto number = extent.as_constant();
    const auto axis = extent.as_variable();
    sizes.push_back(number ? *number : axis ? data[*axis] : quotient);
  }
  return sizes;
}

Value declare_factor(Graph& graph, const std::string& name, const Factor& factor, const Sizes& shape) {
  Value value = declare_input(graph, name, factor.data, shape);
  std::string scale_name = name;
  for (const Scaling& scaling : factor.scales) {
    scale_name += "_scale";
    const Value scales = declare_input(graph, scale_name, scaling.form,
                                       sizes_of_scales(shape, scaling, scale_name + "_blocks"));
    value = graph.dequantize(value, scales, scaling.block, scaling.layout);
  }
  return value;
}

Value declare_offsets(Graph& graph, std::int64_t entries) {
  return declare_input(graph, "offsets", by_element(DType::i32), {entries});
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
    const Value gemm = result.matmul(rows, w);
    return bias ? result.add(gemm, *bias) : gemm;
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

}  // namespace kiln::ops
