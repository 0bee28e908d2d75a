// Constants, casts and the built-in pointwise ops.
#include <algorithm>
#include <bit>
#include <cmath>

#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"

namespace kiln {
namespace {

struct PointwiseRow {
  PointwiseKind kind;
  std::string_view name;  // in graph files and in tile/pointwise_ops.cuh
  std::size_t operands = 1;
};

constexpr PointwiseRow pointwise_rows[] = {
    {PointwiseKind::add, "add", 2},
    {PointwiseKind::sub, "sub", 2},
    {PointwiseKind::mul, "mul", 2},
    {PointwiseKind::div, "div", 2},
    {PointwiseKind::max, "max", 2},
    {PointwiseKind::min, "min", 2},
    {PointwiseKind::relu, "relu"},
    {PointwiseKind::gelu, "gelu"},
    {PointwiseKind::gelu_tanh, "gelu_tanh"},
    {PointwiseKind::silu, "silu"},
    {PointwiseKind::sigmoid, "sigmoid"},
    {PointwiseKind::tanh, "tanh"},
    {PointwiseKind::exp, "exp"},
    {PointwiseKind::log, "log"},
    {PointwiseKind::sqrt, "sqrt"},
    {PointwiseKind::rsqrt, "rsqrt"},
    {PointwiseKind::abs, "abs"},
    {PointwiseKind::neg, "neg"},
    {PointwiseKind::identity, "identity"},
};

std::vector<Value> build_pointwise(Graph& graph, const OpEntry& entry) {
  return {graph.pointwise(op_name(entry.op), entry.in)};
}

std::vector<Value> build_cast(Graph& graph, const OpEntry& entry) {
  return {graph.cast(entry.in[0], std::get<CastOp>(entry.op).dtype)};
}

}  // namespace

std::vector<OpDefinition> pointwise_ops() {
  // A float prints with the fewest digits that read back as it. Files give constants as numbers.
  const Attribute number{"", [](const Op& op) { return fmt::format("{}", std::get<ConstantOp>(op).number); }};
  std::vector<OpDefinition> ops{{"constant", ConstantOp{}, 0, "", {number}},
                                {"cast",
                                 CastOp{},
                                 1,
                                 "one operand",
                                 {attribute("dtype", &CastOp::dtype, Attribute::required)},
                                 {},
                                 0,
                                 build_cast}};
  for (const PointwiseRow& row : pointwise_rows)
    ops.push_back({.name = row.name, .prototype = PointwiseOp{row.kind}, .build = build_pointwise});
  return ops;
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
  std::vector<std::string_view> names;
  for (const PointwiseRow& row : pointwise_rows) names.push_back(row.name);
  const auto found = std::find(names.begin(), names.end(), op);
  if (found == names.end())
    fail(ErrorCode::invalid_graph, "{} is not a pointwise op{}", quote(op), suggest(op, names));
  const auto [kind, name, count] = pointwise_rows[found - names.begin()];

  Rules rules(*def_, std::string(name));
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

}  // namespace kiln
