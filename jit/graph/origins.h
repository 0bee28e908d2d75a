// Where a value of a graph comes from.
#pragma once

#include <optional>
#include <variant>

#include "jit/graph/graph_def.h"

namespace kiln {

// Null for a computed value.
inline const TensorDef* input_of(const Dataflow& graph, ValueId value) {
  const int input = graph.values[value].input;
  return input < 0 ? nullptr : &graph.tensors[input];
}

// Null for an input.
inline const Node* producer_of(const Dataflow& graph, ValueId value) {
  const int node = graph.values[value].producer;
  return node < 0 ? nullptr : &graph.nodes[node];
}

// The op that computes a value, if it is of this kind; else null.
template <class Kind>
const Kind* made_by(const Dataflow& graph, ValueId value) {
  const Node* node = producer_of(graph, value);
  return node == nullptr ? nullptr : std::get_if<Kind>(&node->op);
}

// Whether a value is this result of an op of this kind.
template <class Kind>
bool is_result(const Dataflow& graph, ValueId value, int position) {
  return made_by<Kind>(graph, value) != nullptr && producer_of(graph, value)->outputs[position] == value;
}

// The dtype of either result of a quantize; nothing for any other value.
inline std::optional<DType> quantized_dtype(const Dataflow& graph, ValueId value) {
  const auto* op = made_by<QuantizeOp>(graph, value);
  if (op == nullptr) return std::nullopt;
  return is_result<QuantizeOp>(graph, value, QuantizeOp::data) ? op->dtype : op->scale_dtype;
}

}  // namespace kiln
