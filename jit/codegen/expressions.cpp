// Renders pointwise ops as statements.
#include "jit/codegen/expressions.h"

#include <algorithm>
#include <array>
#include <bit>

#include "jit/compile/functions.h"
#include "jit/support/format.h"

namespace kiln {

Expressions::Expressions(const Problem& problem, Frame frame, std::string column, List<const Node*> nodes,
                         std::set<ValueId> exact)
    : problem_(problem), frame_(std::move(frame)), column_(std::move(column)), exact_(std::move(exact)) {
  for (std::size_t place = nodes.size(); place-- > 0;) {
    const Node& node = *nodes[place];
    if (!always_reads_integers(node) && !exact_.contains(node.outputs[0])) continue;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (reads_integer(problem, node, i)) exact_.insert(node.inputs[i]);
    }
  }
}

void Expressions::bind_load(const Placement& source, const std::string& view,
                            const std::function<std::string(std::string)>& load) {
  const ValueId value = source.value;
  if (source.operand.dtype == DType::i32 && exact_.contains(value)) {
    integers_[value] = fmt::format("__float_as_int({})", load(view + ".as_bits()"));
    floats_[value] = fmt::format("widen({})", integers_[value]);
  } else {
    floats_[value] = load(view);
    integers_[value] = fmt::format("static_cast<int>({})", floats_[value]);
  }
}

std::string Expressions::render(const Node& node, std::string_view indent, bool may_be_unused) {
  const ValueId value = node.outputs[0];
  const int index = count_++;
  // An integer may be read only as one.
  std::string code = fmt::format("{}{}const float t{} = {};\n", indent,
                                 may_be_unused || exact_.contains(value) ? "[[maybe_unused]] " : "", index,
                                 render_op(node, false));
  floats_[value] = fmt::format("t{}", index);
  if (exact_.contains(value)) {
    code += fmt::format("{}const int n{} = {};\n", indent, index, render_op(node, true));
    integers_[value] = fmt::format("n{}", index);
  }
  if (const std::string slope = render_slope(node); !slope.empty()) {
    code += fmt::format("{}const float d{} = {};\n", indent, index, slope);
    slopes_[value] = fmt::format("d{}", index);
  }
  return code;
}

std::string Expressions::render_op(const Node& node, bool in_integers) const {
  if (const auto* constant = std::get_if<ConstantOp>(&node.op)) {
    if (in_integers) return std::to_string(static_cast<int>(constant->number));
    return fmt::format("__uint_as_float({:#x}) /* {} */", std::bit_cast<std::uint32_t>(constant->number),
                       constant->number);
  }
  if (const auto* iota = std::get_if<IotaOp>(&node.op)) {
    const Shape& shape = problem_.values[node.outputs[0]].shape;
    if (shape[iota->axis] == 1) return "0";
    return index_along(frame_, iota->axis - static_cast<int>(shape.size()), "at.row", column_);
  }
  if (const auto* index = std::get_if<ScoreIndexOp>(&node.op)) {
    return std::array{"at.batch[0]", "at.batch[1]", "at.row", "at.key", "at.diagonal"}.at(
        static_cast<int>(index->axis));
  }
  std::vector<std::string_view> inputs;
  for (const ValueId input : node.inputs) {
    const bool is_exact =
        (in_integers || always_reads_integers(node)) && reads_integer(problem_, node, inputs.size());
    inputs.push_back((is_exact ? integers_ : floats_).at(input));
  }
  const std::string operands = join(inputs);
  if (const auto* call = std::get_if<CallOp>(&node.op))
    return fmt::format("{}({{{}}})", entry_of(call->function), operands);
  if (const auto* cast = std::get_if<CastOp>(&node.op))
    return fmt::format("ops::cast<{}>({})", dtype_name(cast->dtype), operands);
  // C++ reserves "and", "or" and "not".
  const bool is_logical = traits_of(std::get<PointwiseOp>(node.op).kind).integers == IntegerRule::tests;
  return fmt::format("ops::{}{}({})", is_logical ? "logical_" : "", op_name(node.op), operands);
}

// The chain rule. Empty for a result that is constant, at least piecewise.
std::string Expressions::render_slope(const Node& node) const {
  const auto varies = [&](ValueId input) { return slopes_.contains(input); };
  if (always_reads_integers(node) || std::none_of(node.inputs.begin(), node.inputs.end(), varies)) return "";
  const auto* op = std::get_if<PointwiseOp>(&node.op);
  if (op == nullptr) return slope(node.inputs[0]);
  if (op->kind == PointwiseKind::select) {
    return fmt::format("ops::select({}, {}, {})", in_f32(node.inputs[0]), slope(node.inputs[1]),
                       slope(node.inputs[2]));
  }
  const std::string operands = join(node.inputs, ", ", [&](ValueId input) { return in_f32(input); });
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (!varies(node.inputs[i])) continue;
    parts.push_back(fmt::format("{} * slopes::{}({}, {}){}", slope(node.inputs[i]), op_name(node.op),
                                in_f32(node.outputs[0]), operands,
                                node.inputs.size() == 1 ? "" : std::array{".by_a", ".by_b"}[i]));
  }
  return join(parts, " + ");
}

}  // namespace kiln
