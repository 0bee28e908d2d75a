// Graphs of GEMMs, for the tests of engines, rules and kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "kiln/graph.h"

namespace kiln::test {

struct GemmSpec {
  std::int64_t m, n, k;
  // For a, b and the result: 'r' is row-major and 'c' is column-major. The default is a linear layer's.
  std::string layout = "rcr";
  DType operands = DType::bf16;
  DType result = DType::bf16;
  std::int64_t pitch_multiple = 1;  // rows are padded to this many elements
  bool constant = false;            // of b
  std::function<Value(Graph&, Value)> epilogue = {};
  Precision precision = Precision::f32;
};

// Its name describes it.
Graph gemm_graph(const GemmSpec& spec);

// A random graph of pointwise ops, inputs of every kind, outputs and totals on one GEMM or on duals.
Graph random_epilogue_graph(unsigned seed);

// A row vector, a column vector, a matrix and a scalar, of three dtypes, around an activation.
std::function<Value(Graph&, Value)> mixed_epilogue(std::int64_t m, std::int64_t n);

}  // namespace kiln::test
