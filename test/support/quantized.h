// Graphs with block-quantised outputs.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kiln/graph.h"

namespace kiln::test {

struct BlockSpec {
  std::vector<std::int64_t> block;
  DType scale_dtype = DType::e8m0;
  // For the data and the scales: 'r' is row-major, and 'c' has the last two axes exchanged.
  const char* layout = "rr";
  DType dtype = DType::e4m3;
};

inline const BlockSpec by_row{{1, 32}};
inline const BlockSpec by_column{{32, 1}};

struct QuantizedSpec {
  std::vector<std::int64_t> shape;  // of the value that is quantised
  std::vector<BlockSpec> blocks;
  std::int64_t k = 0;  // of the GEMM that gives the value; with 0 it is an input
  bool dual = false;   // SwiGLU, of two such values
  bool kept = false;   // the value is an output too
  std::function<Value(Graph&, Value)> epilogue = {};
};

// Its name describes it. The data's lines are padded to 16 bytes.
Graph quantized_graph(const QuantizedSpec& spec);

}  // namespace kiln::test
