// What the graph tests share.
#pragma once

#include <doctest/doctest.h>

#include <string>

#include "jit/graph/problem.h"

// The call must throw an Error whose message has `part`.
#define CHECK_REFUSED(call, part) CHECK_THROWS_WITH_AS(call, doctest::Contains(part), kiln::Error)

namespace kiln {

inline CanonicalGraph canonical(const Graph& graph) { return canonicalize(GraphAccess::def(graph)); }

inline std::string text_of(const Graph& graph) { return canonical(graph).problem.text(); }

// Writing a graph and reading it again loses nothing.
inline void check_round_trip(const Graph& graph) {
  const Graph copy = Graph::from_json(graph.to_json());
  CHECK(text_of(copy) == text_of(graph));
  CHECK(canonical(copy).bindings == canonical(graph).bindings);
  CHECK(copy.tensor_names() == graph.tensor_names());
  CHECK(copy.dims() == graph.dims());
  CHECK(copy.name() == graph.name());
  CHECK(copy.to_json() == graph.to_json());
}

// A graph whose inputs need no names.
class Sketch : public Graph {
 public:
  Value tensor(DType dtype, List<Size> shape, List<Size> stride = {}) {
    return input("t" + std::to_string(tensor_names().size()), dtype, shape, stride);
  }
};

inline std::string shape_of(const Graph& graph, Value value) {
  const GraphDef& def = GraphAccess::def(graph);
  std::string text;
  for (const Expr& extent : def.values[GraphAccess::id(def, value)].shape) {
    text += (text.empty() ? "" : " ") + extent.to_string(def.symbols);
  }
  return text;
}

template <class Op>
const Op& last_op(const Graph& graph) {
  return std::get<Op>(GraphAccess::def(graph).nodes.back().op);
}

inline int align_of(const Graph& graph, std::string_view name) {
  const GraphDef& def = GraphAccess::def(graph);
  std::size_t index = 0;
  while (def.tensor_names.at(index) != name) ++index;
  return def.tensors[index].align;
}

}  // namespace kiln
