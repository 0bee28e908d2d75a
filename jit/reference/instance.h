// A graph at concrete sizes, with its inputs in a processor's memory.
#pragma once

#include <cstdint>
#include <span>

#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"

namespace kiln::reference {

// It refers to all its parts, and owns none.
struct Instance {
  Processor& processor;
  const GraphDef& graph;
  std::span<const std::int64_t> symbols;  // the value of each
  std::span<const Tensor> inputs = {};    // dense, in binding order

  Extents extents(std::span<const Expr> sizes) const {
    Extents result;
    for (const Expr& size : sizes) result.push_back(size.evaluate(symbols));
    return result;
  }
  Extents shape(ValueId value) const { return extents(graph.values[value].shape); }

  // For a value that is an input.
  const Tensor& input(ValueId value) const { return inputs[graph.values[value].input]; }
};

}  // namespace kiln::reference
