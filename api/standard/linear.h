// The graphs of a linear layer. All who build them here get the same keys.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "api/standard/form.h"

namespace kiln::standard {

// y = activation(x w + bias) * (x w_up) + residual, for any number of rows "m". Tensors bind in this order.
struct Linear {
  std::int64_t n;
  std::int64_t k;
  Form x;                                  // [m, k]
  Form w;                                  // [k, n]: PyTorch's weights, transposed, have unit axis 0
  std::optional<Form> w_up = {};           // [k, n]: with it, w is the gate's
  std::optional<Form> bias = {};           // [n]
  std::optional<Form> residual = {};       // [m, n]
  Form y;                                  // [m, n]
  std::optional<Form> preactivation = {};  // [m, n], for the backward pass
  std::string activation = {};             // a pointwise op, or empty
  bool constant_weights = false;
  bool in_place = false;  // y is the residual

  Graph graph() const;
  auto operator<=>(const Linear&) const = default;
};

// dw = dy x, which sums over any number of tokens "m".
struct WeightGradient {
  std::int64_t n;
  std::int64_t k;
  Form dy;  // [n, m]
  Form x;   // [m, k]
  Form dw;  // [n, k]

  Graph graph() const;
  auto operator<=>(const WeightGradient&) const = default;
};

}  // namespace kiln::standard
