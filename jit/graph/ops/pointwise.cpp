// Constants, iota, casts and the built-in pointwise ops.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"

namespace kiln {
namespace {

// In the order of PointwiseKind.
constexpr PointwiseTraits pointwise_rows[] = {
    {PointwiseKind::add, "add", 2, IntegerRule::keeps},
    {PointwiseKind::sub, "sub", 2, IntegerRule::keeps},
    {PointwiseKind::mul, "mul", 2, IntegerRule::keeps},
    {PointwiseKind::div, "div", 2},
    {PointwiseKind::floor_div, "floor_div", 2, IntegerRule::only},
    {PointwiseKind::max, "max", 2, IntegerRule::keeps},
    {PointwiseKind::min, "min", 2, IntegerRule::keeps},
    {PointwiseKind::eq, "eq", 2, IntegerRule::compares},
    {PointwiseKind::ne, "ne", 2, IntegerRule::compares},
    {PointwiseKind::lt, "lt", 2, IntegerRule::compares},
    {PointwiseKind::le, "le", 2, IntegerRule::compares},
    {PointwiseKind::gt, "gt", 2, IntegerRule::compares},
    {PointwiseKind::ge, "ge", 2, IntegerRule::compares},
    {PointwiseKind::logical_and, "and", 2, IntegerRule::tests},
    {PointwiseKind::logical_or, "or", 2, IntegerRule::tests},
    {PointwiseKind::select, "select", 3, IntegerRule::selects},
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
    {PointwiseKind::abs, "abs", 1, IntegerRule::keeps},
    {PointwiseKind::neg, "neg", 1, IntegerRule::keeps},
    {PointwiseKind::sin, "sin"},
    {PointwiseKind::cos, "cos"},
    {PointwiseKind::floor, "floor", 1, IntegerRule::rounds},
    {PointwiseKind::logical_not, "not", 1, IntegerRule::tests},
    {PointwiseKind::identity, "identity", 1, IntegerRule::keeps},
};
static_assert([] {
  int next = 0;
  for (const PointwiseTraits& row : pointwise_rows) {
    if (static_cast<int>(row.kind) != next++) return false;
  }
  return next == static_cast<int>(PointwiseKind::identity) + 1;
}());

// In an op on integers, a whole constant that f32 cannot hold becomes the sum of two that it can.
void restore_whole_constants(Graph& graph, IntegerRule rule, std::vector<ValueId>& inputs) {
  const GraphDef& def = GraphAccess::def(graph);
  const auto is_constant = [&](ValueId input) { return made_by<ConstantOp>(def, input) != nullptr; };
  const auto is_rounded = [&](ValueId input) {
    return is_constant(input) && made_by<ConstantOp>(def, input)->remainder != 0;
  };
  const auto is_whole = [&](ValueId input) { return def.values[input].is_integer || is_rounded(input); };
  if (rule == IntegerRule::none || std::all_of(inputs.begin(), inputs.end(), is_constant) ||
      !std::all_of(inputs.begin() + (rule == IntegerRule::selects ? 1 : 0), inputs.end(), is_whole))
    return;
  for (ValueId& input : inputs) {
    if (!is_rounded(input)) continue;
    const ConstantOp constant = *made_by<ConstantOp>(def, input);
    const auto whole = static_cast<int>(static_cast<double>(constant.number) + constant.remainder);
    const int low = whole % 256;
    const Value high = graph.constant(whole - low);
    input = Rules(GraphAccess::def(graph), "constant").operand(graph.add(high, graph.constant(low)));
  }
}

bool gives_integer(const GraphDef& graph, IntegerRule rule, const std::vector<ValueId>& inputs) {
  if (rule != IntegerRule::keeps && rule != IntegerRule::selects) return rule != IntegerRule::none;
  return std::all_of(inputs.begin() + (rule == IntegerRule::selects ? 1 : 0), inputs.end(),
                     [&](ValueId input) { return graph.values[input].is_integer; });
}

std::vector<Value> build_iota(Graph& graph, const OpEntry& entry) {
  return {graph.iota(entry.shape, std::get<IotaOp>(entry.op).axis)};
}

std::vector<Value> build_pointwise(Graph& graph, const OpEntry& entry) {
  return {graph.pointwise(op_name(entry.op), entry.in)};
}

std::vector<Value> build_cast(Graph& graph, const OpEntry& entry) {
  return {graph.cast(entry.in[0], std::get<CastOp>(entry.op).dtype)};
}

}  // namespace

const PointwiseTraits& traits_of(PointwiseKind kind) { return pointwise_rows[static_cast<int>(kind)]; }

std::vector<OpDefinition> pointwise_ops() {
  // A float prints with the fewest digits that read back as it. Files give constants as numbers.
  const Attribute number{"", [](const Op& op) { return fmt::format("{}", std::get<ConstantOp>(op).number); }};
  std::vector<OpDefinition> ops{{"constant", ConstantOp{}, 0, "no operands", {number}},
                                {.name = "cast",
                                 .prototype = CastOp{},
                                 .operand_count = 1,
                                 .operands = "one operand",
                                 .attributes = {attribute("dtype", &CastOp::dtype, Attribute::required)},
                                 .build = build_cast}};
  ops.push_back({.name = "iota",
                 .prototype = IotaOp{},
                 .operand_count = 0,
                 .operands = "no operands",
                 .attributes = {attribute("axis", &IotaOp::axis, Attribute::required)},
                 .build = build_iota,
                 .takes_shape = true});
  for (const PointwiseTraits& row : pointwise_rows)
    ops.push_back({.name = row.name, .prototype = PointwiseOp{row.kind}, .build = build_pointwise});
  return ops;
}

Value Graph::constant(double number) {
  Rules rules(*def_, "constant");
  const auto rounded = static_cast<float>(number);
  if (!std::isfinite(rounded)) rules.refuse("{} is not a finite number in f32", number);
  const bool is_i32 = number == std::trunc(number) && std::abs(number) < 0x1p31;
  const int remainder = is_i32 ? static_cast<int>(number - rounded) : 0;
  // Equal constants are one value, as a graph file cannot tell whether they were.
  for (const Node& node : def_->nodes) {
    const auto* known = std::get_if<ConstantOp>(&node.op);
    if (known != nullptr && std::bit_cast<int>(known->number) == std::bit_cast<int>(rounded) &&
        known->remainder == remainder) {
      return GraphAccess::value(*def_, node.outputs[0]);
    }
  }
  const bool is_integer = rounded == std::trunc(rounded) && std::abs(rounded) < 0x1p31F;
  return rules.add_node(ConstantOp{rounded, remainder}, {}, {Shape()}, is_integer)[0];
}

Value Graph::iota(List<Size> shape, int axis) {
  Rules rules(*def_, "iota");
  const Shape extents = rules.known_shape(shape);
  return rules.add_node(IotaOp{rules.axis(axis, extents, "the shape " + rules.show(extents))}, {}, {extents},
                        true)[0];
}

Value Graph::pointwise(std::string_view op, List<Value> operands) {
  std::vector<std::string_view> names;
  for (const PointwiseTraits& row : pointwise_rows) names.push_back(row.name);
  const auto found = std::find(names.begin(), names.end(), op);
  if (found == names.end())
    fail(ErrorCode::invalid_graph, "{} is not a pointwise op{}", quote(op), suggest(op, names));
  const auto [kind, name, count, integers] = pointwise_rows[found - names.begin()];

  Rules rules(*def_, std::string(name));
  if (operands.size() != count) {
    rules.refuse("takes {}, but has {}",
                 std::array{"one operand", "two operands", "three operands"}[count - 1], operands.size());
  }
  std::vector<ValueId> inputs;
  for (const Value operand : operands) inputs.push_back(rules.operand(operand));
  restore_whole_constants(*this, integers, inputs);
  for (const ValueId input : inputs) {
    if (integers == IntegerRule::only && !def_->values[input].is_integer)
      rules.refuse("takes integers, but {} is not one", rules.describe(input));
  }
  return rules.add_node(PointwiseOp{kind}, inputs, {rules.broadcast(inputs)},
                        gives_integer(*def_, integers, inputs))[0];
}

Value Graph::cast(Value x, DType dtype) {
  Rules rules(*def_, "cast");
  rules.check_dtype("the dtype", dtype, writable_dtypes);
  const ValueId input = rules.operand(x);
  return rules.add_node(CastOp{dtype}, {input}, {rules.shape(input)})[0];
}

}  // namespace kiln
