// Graphs of GEMMs with scaled operands or groups.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "jit/graph/ops.h"

namespace kiln::test {

// One scale for `outer` rows of a, or columns of b, by `k`. 0 is the whole axis.
struct ScaleSpec {
  std::int64_t outer, k;
  DType dtype = DType::f32;
  bool outer_major = false;  // the scales are contiguous along the outer axis
  ScaleLayout layout = ScaleLayout::linear;
};

struct FactorSpec {
  DType dtype = DType::bf16;
  std::optional<ScaleSpec> scales = {};
  bool transposed = false;  // not contiguous along K
};

struct ScaledSpec {
  std::int64_t m, n, k;
  FactorSpec a = {}, b = {};
  std::optional<GroupedMatmulOp::Form> form = {};
  std::int64_t groups = 4;
  bool bias = false;  // of each group
  bool dual = false;  // SwiGLU
  DType result = DType::bf16;
  std::function<Value(Graph&, Value)> epilogue = {};
};

// Its name describes it. The inputs are a, a_scales, offsets, b, b_scales and b_bias, and the output is c.
Graph scaled_graph(const ScaledSpec& spec);

}  // namespace kiln::test
