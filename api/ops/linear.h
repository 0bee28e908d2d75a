// The graphs of linear layers, plain, scaled or grouped. All who build them here get the same keys.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>
#include "api/ops/form.h"

namespace kiln::ops {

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
  std::optional<Form> up = {};             // [m, n]: x w_up, likewise
  std::string activation = {};             // a pointwise op, or empty
  bool constant_weights = false;
  bool in_place = false;  // y is the residual
  Precision precision = Precision::f32;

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
  Precision precision = Precision::f32;

  Graph graph() const;
  auto operator<=>(const WeightGradient&) const = default;
};

// As Graph::dequantize takes them. One scale for a whole tensor is a scalar, and has no block.
struct Scaling {
  Form form;
  std::vector<std::int64_t> block = {};
  ScaleLayout layout = ScaleLayout::linear;

  auto operator<=>(const Scaling&) const = default;
};

struct Factor {
  Form data;
  std::vector<Scaling> scales = {};

  auto operator<=>(const Factor&) const = default;
};

struct Projection {
  Factor w;                       // [k, n], or [groups, k, n]
  std::optional<Form> bias = {};  // [n], or [groups, n]

  auto operator<=>(const Projection&) const = default;
};

// y = activation(x w + bias) * (x w_up + bias_up), for any number of rows "m". Tensors bind in this order,
// with the offsets of any groups after x, and each operand's scales after it.
struct ScaledLinear {
  std::int64_t n;
  std::int64_t k;
  std::int64_t groups = 0;
  bool masked = false;                  // x and y have a first axis of groups
  Factor x;                             // [m, k]
  std::vector<Projection> projections;  // one, or a gate's and then the other
  Form y;                               // [m, n]
  std::string activation = {};

  Graph graph() const;
  auto operator<=>(const ScaledLinear&) const = default;
};

// dw[g] = dy x over the tokens of group g. Tensors bind as dy, x, offsets, dw.
struct GroupedGradient {
  std::int64_t n;
  std::int64_t k;
  std::int64_t groups;
  Form dy;  // [n, m]
  Form x;   // [m, k]
  Form dw;  // [groups, n, k]

  Graph graph() const;
  auto operator<=>(const GroupedGradient&) const = default;
};

// Of [m, k], or of ["batch", m, k] with a block of three extents.
struct Quantize {
  std::int64_t k;
  std::vector<std::int64_t> block;
  Form x, data, scales;

  Graph graph() const;
  auto operator<=>(const Quantize&) const = default;
};

}  // namespace kiln::ops
