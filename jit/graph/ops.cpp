// The names of ops, and building the pointwise ones and reductions.
#include <algorithm>
#include <bit>
#include <cmath>

#include "jit/graph/ops/rules.h"
#include "jit/support/text.h"

namespace kiln {

const std::vector<std::string_view>& pointwise_names() {
  static const std::vector<std::string_view> names{
      "add",     "sub",  "mul", "div", "max",  "min",   "relu", "gelu", "gelu_tanh", "silu",
      "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "abs",  "neg",  "identity"};
  return names;
}

const std::vector<std::string_view>& reduction_names() {
  static const std::vector<std::string_view> names{"sum", "max", "amax"};
  return names;
}

std::string_view pointwise_name(PointwiseKind kind) {
  return pointwise_names().at(static_cast<std::size_t>(kind));
}

std::string_view reduction_name(Reduction kind) {
  return reduction_names().at(static_cast<std::size_t>(kind));
}

std::string_view op_name(const Op& op) {
  if (const auto* pointwise = std::get_if<PointwiseOp>(&op)) return pointwise_name(pointwise->kind);
  constexpr std::array names{"constant",   "pointwise", "cast",       "matmul",
                             "reduce",     "sdpa",      "sdpa_merge", "grouped_matmul",
                             "dequantize", "quantize",  "call",       "sdpa_backward"};
  static_assert(names.size() == std::variant_size_v<Op>);
  return names[op.index()];
}

Value Graph::constant(double number) {
  Rules rules(*def_, "constant");
  const auto rounded = static_cast<float>(number);
  if (!std::isfinite(rounded)) rules.refuse("{} is not a finite number in f32", number);
  // Equal constants are one value, as a graph file cannot tell whether they were.
  for (const Node& node : def_->nodes) {
    const auto* known = std::get_if<ConstantOp>(&node.op);
    if (known != nullptr && std::bit_cast<int>(known->number) == std::bit_cast<int>(rounded)) {
      return GraphAccess::value(*def_, node.outputs[0]);
    }
  }
  return rules.add_node(ConstantOp{rounded}, {}, {Shape()})[0];
}

Value Graph::pointwise(std::string_view op, List<Value> operands) {
  const std::vector<std::string_view>& names = pointwise_names();
  const auto found = std::find(names.begin(), names.end(), op);
  if (found == names.end())
    fail(ErrorCode::invalid_graph, "{} is not a pointwise op{}", quote(op), suggest(op, names));
  const auto kind = static_cast<PointwiseKind>(found - names.begin());

  Rules rules(*def_, std::string(op));
  const std::size_t count = kind <= PointwiseKind::min ? 2 : 1;
  if (operands.size() != count) {
    rules.refuse("takes {}, but has {}", count == 2 ? "two operands" : "one operand", operands.size());
  }
  std::vector<ValueId> inputs;
  for (const Value operand : operands) inputs.push_back(rules.operand(operand));
  return rules.add_node(PointwiseOp{kind}, inputs, {rules.broadcast(inputs)})[0];
}

Value Graph::cast(Value x, DType dtype) {
  Rules rules(*def_, "cast");
  rules.check_dtype("the dtype", dtype, writable_dtypes);
  const ValueId input = rules.operand(x);
  return rules.add_node(CastOp{dtype}, {input}, {rules.shape(input)})[0];
}

Value Graph::reduce(Value x, Reduction kind, List<int> axes) {
  Rules rules(*def_, "reduce");
  if (static_cast<std::size_t>(kind) >= reduction_names().size()) {
    rules.refuse("{} is not a kind of reduction", static_cast<int>(kind));
  }
  const ValueId input = rules.operand(x);
  const int rank = static_cast<int>(rules.shape(input).size());
  std::vector<bool> reduced(rank, axes.empty());
  for (const int axis : axes) {
    if (axis < -rank || axis >= rank) rules.refuse("{} has no axis {}", rules.describe(input), axis);
    if (reduced[(axis + rank) % rank]) rules.refuse("axis {} is listed twice", (axis + rank) % rank);
    reduced[(axis + rank) % rank] = true;
  }
  ReduceOp op{kind, {}};
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    if (reduced[axis]) {
      op.axes.push_back(axis);
    } else {
      shape.push_back(rules.shape(input)[axis]);
    }
  }
  return rules.add_node(std::move(op), {input}, {shape})[0];
}

}  // namespace kiln
