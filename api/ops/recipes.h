// Reads a scaled or grouped layer off its tensors, as PyTorch lays them out. The scales' shapes pick the
// recipes, unless those are named.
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
  // Of each operand's first scale, such as "row", "128x128" or "1x32_swizzled". Empty: the one that fits.
  std::string x_recipe = {}, w_recipe = {};
};

struct ScaledCall {
  ScaledLinear op;
  std::vector<TensorView> views;  // in binding order
};

// Throws Error (invalid_argument), with the shapes that a scale may have.
ScaledCall read_call(const ScaledTensors& tensors);

// The name of the weights' recipe if 128 rows share its blocks or tiles, and the gate ends within one. No
// view of such scales describes the second half, so read_call() refuses them.
std::optional<std::string_view> straddling_recipe(const ScaledTensors& tensors);

}  // namespace kiln::ops
