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
