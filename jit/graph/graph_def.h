// The checked form of a graph, which every layer reads, and where each of its values comes from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jit/graph/expr.h"
#include "jit/graph/ops.h"
#include "kiln/graph.h"

namespace kiln {

// An index into Dataflow::values.
using ValueId = int;
inline constexpr ValueId no_value = -1;

// Limits that let a launch work on the stack.
inline constexpr int max_tensors = 64;
inline constexpr int max_symbols = 64;
// Kernels index each axis with 32 bits. Offsets, which multiply by strides, have 64.
inline constexpr std::int64_t max_extent = (std::int64_t{1} << 31) - 1024;
// Limits far above real use, past which a graph is refused at once.
inline constexpr int max_ops = 1024;
inline constexpr int max_name_bytes = 256;
inline constexpr int max_align = 4096;
inline constexpr std::int64_t max_tensor_bytes = std::int64_t{1} << 48;
inline constexpr std::int64_t max_dim_combinations = 65536;

inline constexpr int max_score_ops = 64;

// What a value reads of the arguments of attention's functions. One that reads any exists only inside
// attention's kernels.
enum class ScoreUse { none, indices, score };

struct ValueDef {
  Shape shape;
  int input = -1;     // the tensor that it is read from, or else
  int producer = -1;  // the node that computes it, in f32
  // It also has an exact value in i32, which comparisons and i32 outputs read. Booleans are 0 and 1.
  bool is_integer = false;
  int reduction_depth = 0;  // the most reductions on a path from an input
  ScoreUse score_use = ScoreUse::none;
};

struct Node {
  Op op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
};

// A tensor in the caller's memory.
struct TensorDef {
  ValueId value;  // gives its shape
  bool is_output;
  DType dtype;
  std::vector<Expr> strides;  // in elements
  int align;                  // of its address, and of the strides of axes longer than 1 that are not 1
  bool constant = false;
  int alias = -1;  // for an output, the input tensor at the same address, of the same dtype and layout
};

struct Dataflow {
  std::vector<ValueDef> values;
  std::vector<Node> nodes;         // each after the nodes that it reads from
  std::vector<TensorDef> tensors;  // inputs, then outputs
  Constraints constraints;

  const Shape& shape_of(int tensor) const { return values[tensors[tensor].value].shape; }
};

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

// The value whose elements a chain of strided views shows.
inline ValueId under_views(const Dataflow& graph, ValueId value) {
  while (producer_of(graph, value) != nullptr && is_strided_view(producer_of(graph, value)->op))
    value = producer_of(graph, value)->inputs[0];
  return value;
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
  if (made_by<Kind>(graph, value) == nullptr) return false;
  const std::vector<ValueId>& results = producer_of(graph, value)->outputs;
  return position < std::ssize(results) && results[position] == value;
}

// Whether a node reads the exact value of this one of its inputs, wherever its own exact value is needed.
inline bool reads_integer(const Dataflow& graph, const Node& node, std::size_t position) {
  const auto* op = std::get_if<PointwiseOp>(&node.op);
  if (op == nullptr) return false;
  const auto is_integer = [&](ValueId value) { return graph.values[value].is_integer; };
  switch (traits_of(op->kind).integers) {
    case IntegerRule::only:
    case IntegerRule::keeps: return is_integer(node.outputs[0]);
    case IntegerRule::selects: return position > 0 && is_integer(node.outputs[0]);
    case IntegerRule::compares: return is_integer(node.inputs[0]) && is_integer(node.inputs[1]);
    default: return false;
  }
}

// Whether a node's result is 0 or 1, and so is as exact in f32 as in i32.
inline bool is_predicate(const Node& node) {
  const auto* op = std::get_if<PointwiseOp>(&node.op);
  return op != nullptr && traits_of(op->kind).integers >= IntegerRule::compares;
}

// Whether a node reads exact values for its result in f32 too.
inline bool always_reads_integers(const Node& node) {
  const auto* op = std::get_if<PointwiseOp>(&node.op);
  return is_predicate(node) || (op != nullptr && traits_of(op->kind).integers == IntegerRule::only);
}

inline bool is_integral(DType dtype) { return dtype == DType::i32 || dtype == DType::boolean; }

// The dtype of either result of a quantize; nothing for any other value.
inline std::optional<DType> quantized_dtype(const Dataflow& graph, ValueId value) {
  const auto* op = made_by<QuantizeOp>(graph, value);
  if (op == nullptr) return std::nullopt;
  return is_result<QuantizeOp>(graph, value, QuantizeOp::data) ? op->dtype : op->scale_dtype;
}

// A graph as its author wrote it. Variable i of its expressions is symbols[i], and its tensors stand in
// binding order.
struct GraphDef : Dataflow {
  std::string name;
  std::vector<std::string> symbols;
  std::vector<std::string> tensor_names;
  DimValues dims;
  std::vector<bool> declares_align;  // for each tensor, whether its author chose `align`
  // Each copy of a graph has an identity of its own, and each value keeps that of the copy that made it.
  std::uint64_t identity = 0;
  std::vector<std::uint64_t> value_origins;
};

// The way into Graph and Value for Kiln's own code.
struct GraphAccess {
  static const GraphDef& def(const Graph& graph) { return *graph.def_; }
  static GraphDef& def(Graph& graph) { return *graph.def_; }
  static Value value(const GraphDef& def, ValueId id) { return {def.value_origins[id], id}; }
  // Throws Error (invalid_graph) for a value of another graph.
  static ValueId id(const GraphDef& def, Value value);
};

}  // namespace kiln
