// Reductions over any axes.
#include "jit/graph/ops/definition.h"
#include "jit/graph/ops/rules.h"

namespace kiln {
namespace {

std::vector<Value> build_reduce(Graph& graph, const OpEntry& entry) {
  const auto& op = std::get<ReduceOp>(entry.op);
  if (const auto axes = entry.field.find("axes"); axes && op.axes.empty())
    axes->refuse("the list is empty; leave it out to reduce over all axes");
  return {graph.reduce(entry.in[0], op.kind, op.axes, op.keepdims)};
}

}  // namespace

std::vector<OpDefinition> reduce_ops() {
  return {{.name = "reduce",
           .prototype = ReduceOp{},
           .operand_count = 1,
           .operands = "one operand",
           .attributes = {choice("kind", &ReduceOp::kind, {"sum", "max", "amax", "min", "mean"},
                                 Attribute::required),
                          attribute("axes", &ReduceOp::axes), attribute("keepdims", &ReduceOp::keepdims)},
           .build = build_reduce}};
}

Value Graph::reduce(Value x, Reduction kind, List<int> axes, bool keepdims) {
  Rules rules(*def_, "reduce");
  if (kind < Reduction::sum || kind > Reduction::mean) {
    rules.refuse("{} is not a kind of reduction", static_cast<int>(kind));
  }
  const ValueId input = rules.operand(x);
  const int rank = static_cast<int>(rules.shape(input).size());
  std::vector<bool> reduced(rank, axes.empty());
  for (const int listed : axes) {
    const int axis = rules.axis(listed, input);
    if (reduced[axis]) rules.refuse("axis {} is listed twice", axis);
    reduced[axis] = true;
  }
  ReduceOp op{kind, {}, keepdims};
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    if (reduced[axis]) {
      op.axes.push_back(axis);
      if (keepdims) shape.emplace_back(1);
    } else {
      shape.push_back(rules.shape(input)[axis]);
    }
  }
  return rules.add_node(std::move(op), {input}, {shape})[0];
}

}  // namespace kiln
