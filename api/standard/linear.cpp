// The graphs of a linear layer.
#include "api/standard/linear.h"

namespace kiln::standard {

Graph Linear::graph() const {
  Graph result(w_up ? "gated_linear" : "linear");
  const Value rows = declare_input(result, "x", x, {"m", k});
  const auto product = [&](std::string_view name, const Form& weights) {
    return result.matmul(rows, declare_input(result, name, weights, {k, n}, constant_weights));
  };
  Value sum = product(w_up ? "w_gate" : "w", w);
  const std::optional<Value> up = w_up ? std::optional(product("w_up", *w_up)) : std::nullopt;
  if (bias) sum = result.add(sum, declare_input(result, "bias", *bias, {n}));
  Value value = activation.empty() ? sum : result.pointwise(activation, {sum});
  if (up) value = result.mul(value, *up);
  if (residual) value = result.add(value, declare_input(result, "residual", *residual, {"m", n}));

  if (in_place) {
    result.output("out", value, y.dtype, {.alias = "residual"});
  } else {
    declare_output(result, "out", value, y, {"m", n});
  }
  if (preactivation) declare_output(result, "preactivation", sum, *preactivation, {"m", n});
  return result;
}

Graph WeightGradient::graph() const {
  Graph result("weight_gradient");
  const Value left = declare_input(result, "dy", dy, {n, "m"});
  const Value right = declare_input(result, "x", x, {"m", k});
  declare_output(result, "dw", result.matmul(left, right), dw, {n, k});
  return result;
}

}  // namespace kiln::standard
