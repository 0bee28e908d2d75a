// The canonical form of a graph: all that decides its kernels, and nothing else.
#pragma once

#include <string>
#include <vector>

#include "jit/graph/graph_def.h"

namespace kiln {

inline constexpr int max_variables = max_symbols + max_tensors * max_rank;

// No names, no dead ops (an unused result is no_value), no unused inputs, and a fixed order of values,
// nodes and tensors.
//
// Variables 0 to size_count - 1 are the symbols that occur in shapes, and the others are strides. A tensor's
// stride is the constant 0 on an axis of fixed extent 1, the constant 1 on its unit-stride axis (it has at
// most one), and otherwise a variable of its own; or in a graph that reshapes, the span of the axis that it
// is declared to step over. `align` is at most 16.
struct Problem : Dataflow {
  int size_count = 0;
  int variable_count = 0;

  // Equal exactly when the problems are.
  std::string text() const;
};

struct CanonicalGraph {
  Problem problem;
  std::vector<int> bindings;    // for each tensor of the problem, its position in the graph
  std::vector<Expr> variables;  // each variable of the problem, over the graph's symbols
};

// Throws Error (invalid_graph) if the graph is not whole: it has no output, or an alias that is unsafe.
CanonicalGraph canonicalize(const GraphDef& graph);

}  // namespace kiln
