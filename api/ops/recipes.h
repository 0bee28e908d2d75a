// Reads a scaled or grouped layer off its tensors, as PyTorch lays them out. The scales' shapes pick the
// recipe.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/ops/linear.h"

namespace kiln::ops {

// All but the shapes of the scales must have been checked.
struct ScaledTensors {
  TensorView x;  // [m, k], or [groups, m, k]
  TensorView w;  // [n, k], or [groups, n, k]
  TensorView y;
  std::vector<TensorView> x_scales = {}, w_scales = {};
  std::optional<TensorView> bias = {}, offsets = {};
  std::string activation = {};
  bool gated = false;  // the first half of the n rows of w is the gate's
};

struct ScaledCall {
  ScaledLinear op;
  std::vector<TensorView> views;  // in binding order
};

// Throws Error (invalid_argument), with the shapes that a scale may have.
ScaledCall read_call(const ScaledTensors& tensors);

}  // namespace kiln::ops
