// Views: reshape, transpose, slice, concat, gather and scatter.
#include <algorithm>

#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"

namespace kiln {
namespace {

// Each is one more branch in the load of an element.
constexpr std::size_t most_concatenated = 8;
// In bytes of its stored form. Each concat of a value with itself would double it.
constexpr std::size_t longest_formula = 128;

bool is_inferred(const Size& size) {
  const auto* number = std::get_if<std::int64_t>(&size.value);
  return number != nullptr && *number == -1;
}

Value add_view(Rules& rules, Op op, std::vector<ValueId> inputs, const Shape& shape, bool is_integer) {
  if (shape.size() > max_rank)
    rules.refuse("the result's rank is {}, over the limit of {}", shape.size(), max_rank);
  for (const Expr& extent : shape) {
    if (extent.encode().size() > longest_formula)
      rules.refuse(
          "an extent of the result is too long a formula of the symbols; join fewer symbolic extents");
    if (extent.as_constant() > max_extent)
      rules.refuse("the result {} has an extent over the limit of {}", rules.show(shape), max_extent);
  }
  return rules.add_node(std::move(op), std::move(inputs), {shape}, is_integer)[0];
}

std::vector<Value> build_reshape(Graph& graph, const OpEntry& entry) {
  return {graph.reshape(entry.in[0], entry.shape)};
}

std::vector<Value> build_transpose(Graph& graph, const OpEntry& entry) {
  return {graph.transpose(entry.in[0], std::get<TransposeOp>(entry.op).axes)};
}

std::vector<Value> build_slice(Graph& graph, const OpEntry& entry) {
  const auto& op = std::get<SliceOp>(entry.op);
  return {graph.slice(entry.in[0], op.axis, op.start, op.stop, op.step)};
}

std::vector<Value> build_concat(Graph& graph, const OpEntry& entry) {
  return {graph.concat(entry.in, std::get<ConcatOp>(entry.op).axis)};
}

std::vector<Value> build_gather(Graph& graph, const OpEntry& entry) {
  return {graph.gather(entry.in[0], entry.in[1], std::get<GatherOp>(entry.op).axis)};
}

std::vector<Value> build_scatter(Graph& graph, const OpEntry& entry) {
  return {graph.scatter(entry.in[0], entry.in[1], entry.in[2], std::get<ScatterOp>(entry.op).axis)};
}

Shape gathered_shape(const Rules& rules, ValueId data, ValueId indices, int axis) {
  if (!rules.graph().values[indices].is_integer)
    rules.refuse("the indices, {}, are not integers", rules.describe(indices));
  Shape shape = rules.shape(data);
  shape.insert(shape.erase(shape.begin() + axis), rules.shape(indices).begin(), rules.shape(indices).end());
  return shape;
}

}  // namespace

std::vector<OpDefinition> view_ops() {
  return {{.name = "reshape",
           .prototype = ReshapeOp{},
           .operand_count = 1,
           .operands = "one operand",
           .build = build_reshape,
           .takes_shape = true},
          {.name = "transpose",
           .prototype = TransposeOp{},
           .operand_count = 1,
           .operands = "one operand",
           .attributes = {attribute("axes", &TransposeOp::axes, Attribute::required)},
           .build = build_transpose},
          {.name = "slice",
           .prototype = SliceOp{0, 0, INT64_MAX, 1},
           .operand_count = 1,
           .operands = "one operand",
           .attributes = {attribute("axis", &SliceOp::axis, Attribute::required),
                          attribute("start", &SliceOp::start), attribute("stop", &SliceOp::stop),
                          attribute("step", &SliceOp::step)},
           .build = build_slice},
          {.name = "concat",
           .prototype = ConcatOp{},
           .attributes = {attribute("axis", &ConcatOp::axis, Attribute::required)},
           .build = build_concat},
          {.name = "gather",
           .prototype = GatherOp{},
           .operand_count = 2,
           .operands = "data and indices",
           .attributes = {attribute("axis", &GatherOp::axis, Attribute::required)},
           .side_inputs = 0b10,
           .build = build_gather},
          {.name = "scatter",
           .prototype = ScatterOp{},
           .operand_count = 3,
           .operands = "data, indices and updates",
           .attributes = {attribute("axis", &ScatterOp::axis, Attribute::required)},
           .side_inputs = 0b10,
           .build = build_scatter}};
}

Value Graph::reshape(Value x, List<Size> shape) {
  Rules rules(*def_, "reshape");
  const ValueId input = rules.operand(x);
  if (std::count_if(shape.begin(), shape.end(), is_inferred) > 1) rules.refuse("only one extent can be -1");
  std::vector<Size> given(shape.begin(), shape.end());
  const auto inferred = std::find_if(given.begin(), given.end(), is_inferred);
  if (inferred != given.end()) *inferred = 1;
  Shape extents = rules.known_shape(given);

  const Expr count = element_count(rules.shape(input)), known = element_count(extents);
  const std::optional<Expr> rest = count.exact_quotient(known);
  if (inferred != given.end() && !rest)
    rules.refuse("{} has {} elements, which is no multiple of {}", rules.describe(input), rules.show(count),
                 rules.show(known));
  if (inferred != given.end()) {
    extents[inferred - given.begin()] = *rest;
  } else if (rest != 1 && count != known) {
    rules.refuse("{} has {} elements, but the shape {} has {}", rules.describe(input), rules.show(count),
                 rules.show(extents), rules.show(known));
  }
  return add_view(rules, ReshapeOp{}, {input}, extents, def_->values[input].is_integer);
}

Value Graph::transpose(Value x, List<int> axes) {
  Rules rules(*def_, "transpose");
  const ValueId input = rules.operand(x);
  if (axes.size() != rules.shape(input).size())
    rules.refuse("{} has {} axes, but {} are listed", rules.describe(input), rules.shape(input).size(),
                 axes.size());
  TransposeOp op;
  Shape shape;
  for (const int listed : axes) {
    const int axis = rules.axis(listed, input);
    if (std::count(op.axes.begin(), op.axes.end(), axis) > 0) rules.refuse("axis {} is listed twice", axis);
    op.axes.push_back(axis);
    shape.push_back(rules.shape(input)[axis]);
  }
  return add_view(rules, std::move(op), {input}, shape, def_->values[input].is_integer);
}

Value Graph::slice(Value x, int axis, std::int64_t start, std::int64_t stop, std::int64_t step) {
  Rules rules(*def_, "slice");
  const ValueId input = rules.operand(x);
  axis = rules.axis(axis, input);
  Shape shape = rules.shape(input);
  const std::int64_t extent = shape[axis].as_constant().value_or(-1);
  if (extent < 0) rules.refuse("axis {} of {} must have a fixed extent", axis, rules.describe(input));
  if (step < 1 || step > max_extent)
    rules.refuse("the step is {}, but must be from 1 to {}", step, max_extent);
  const auto inside = [&](std::int64_t index) {
    return std::clamp<std::int64_t>(index < 0 ? index + extent : index, 0, extent);
  };
  const SliceOp op{axis, inside(start), std::max(inside(stop), inside(start)), step};
  shape[axis] = ceil_div(Expr(op.stop - op.start), step);
  return add_view(rules, op, {input}, shape, def_->values[input].is_integer);
}

Value Graph::concat(List<Value> parts, int axis) {
  Rules rules(*def_, "concat");
  if (parts.empty() || parts.size() > most_concatenated)
    rules.refuse("takes 1 to {} operands, but has {}", most_concatenated, parts.size());
  std::vector<ValueId> inputs;
  for (const Value part : parts) inputs.push_back(rules.operand(part));
  axis = rules.axis(axis, inputs[0]);
  Shape shape = rules.shape(inputs[0]);
  Expr total = 0;
  bool is_integer = true;
  for (const ValueId input : inputs) {
    if (rules.shape(input).size() == shape.size()) shape[axis] = rules.shape(input)[axis];
    if (rules.shape(input) != shape)
      rules.refuse("{} and {} may differ only along axis {}", rules.describe(inputs[0]),
                   rules.describe(input), axis);
    total = total + shape[axis];
    is_integer = is_integer && def_->values[input].is_integer;
  }
  shape[axis] = total;
  return add_view(rules, ConcatOp{axis}, inputs, shape, is_integer);
}

Value Graph::gather(Value x, Value indices, int axis) {
  Rules rules(*def_, "gather");
  const ValueId data = rules.operand(x), places = rules.operand(indices, {DType::i32});
  axis = rules.axis(axis, data);
  return add_view(rules, GatherOp{axis}, {data, places}, gathered_shape(rules, data, places, axis),
                  def_->values[data].is_integer);
}

Value Graph::scatter(Value x, Value indices, Value updates, int axis) {
  Rules rules(*def_, "scatter");
  const ValueId data = rules.operand(x), places = rules.operand(indices, {DType::i32});
  const ValueId values = rules.operand(updates);
  if (rules.declared(data) == nullptr) rules.refuse("the data, {}, must be an input", rules.describe(data));
  axis = rules.axis(axis, data);
  if (const Shape wanted = gathered_shape(rules, data, places, axis); rules.shape(values) != wanted)
    rules.refuse("the updates, {}, must have the shape {}", rules.describe(values), rules.show(wanted));
  return add_view(rules, ScatterOp{axis}, {data, places, values}, Shape(rules.shape(data)),
                  def_->values[data].is_integer && def_->values[values].is_integer);
}

}  // namespace kiln
