// Ranks the parts of a graph by their place in it.
#include "jit/graph/structure.h"

#include <algorithm>
#include <array>

#include "jit/graph/layout.h"
#include "jit/graph/problem.h"
#include "jit/support/hash.h"

namespace kiln {
namespace {

// SplitMix64's finaliser. It decides the canonical order, so changing it changes every stored problem's key.
std::uint64_t mix(std::uint64_t seed, std::uint64_t more) {
  std::uint64_t bits = seed * 0x9e3779b97f4a7c15 + more + 1;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

std::uint64_t role(const Node& node, std::size_t position) { return is_commutative(node.op) ? 0 : position; }

}  // namespace

bool is_commutative(const Op& op) {
  const auto* pointwise = std::get_if<PointwiseOp>(&op);
  if (pointwise == nullptr) return false;
  const PointwiseKind kind = pointwise->kind;
  return kind == PointwiseKind::add || kind == PointwiseKind::mul || kind == PointwiseKind::max ||
         kind == PointwiseKind::min;
}

Structure::Structure(const GraphDef& graph)
    : graph_(graph), live_(graph.values.size()), depths_(graph.values.size()), colours_(graph.values.size()) {
  find_live_nodes();
  for (const Node* node : nodes_) {
    const std::uint64_t label = hash_fields({op_text(live_op(*node))}).low;
    int depth = 0;
    for (const ValueId input : node->inputs) {
      if (input != no_value) depth = std::max(depth, depths_[input] + 1);
    }
    for (std::size_t position = 0; position < node->outputs.size(); ++position) {
      colours_[node->outputs[position]] = mix(label, position);
      depths_[node->outputs[position]] = depth;
    }
  }
  // Sums do not depend on the order of their terms.
  for (int index = 0; index < std::ssize(graph.tensors); ++index) {
    const TensorDef& tensor = graph.tensors[index];
    colours_[tensor.value] += tensor_colour(index);
    if (tensor.alias < 0 || !is_live(graph.tensors[tensor.alias].value)) continue;
    colours_[tensor.value] += mix(tensor_colour(index), 0);
    colours_[graph.tensors[tensor.alias].value] += mix(tensor_colour(index), 1);
  }
  for (int round = 0; round < 3; ++round) {
    spread_through_symbols();
    spread_backward();
    spread_forward();
  }
}

Structure::Rank Structure::output_rank(int tensor) const {
  const TensorDef& output = graph_.tensors[tensor];
  std::uint64_t colour = mix(colours_[output.value], tensor_colour(tensor));
  if (output.alias >= 0 && is_live(graph_.tensors[output.alias].value)) {
    colour = mix(colour, colours_[graph_.tensors[output.alias].value]);
  }
  return {depths_[output.value], colour};
}

Op Structure::live_op(const Node& node) const {
  Op op = node.op;
  auto* attention = std::get_if<AttentionOp>(&op);
  if (attention != nullptr && !is_live(node.outputs[AttentionOp::lse])) attention->lse_base2 = false;
  return op;
}

void Structure::find_live_nodes() {
  for (const TensorDef& tensor : graph_.tensors) {
    if (tensor.is_output) live_[tensor.value] = true;
  }
  for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
    if (std::none_of(node->outputs.begin(), node->outputs.end(), [&](ValueId id) { return is_live(id); }))
      continue;
    nodes_.push_back(&*node);
    // Its kernels cannot make the one without the other.
    if (std::holds_alternative<QuantizeOp>(node->op)) {
      for (const ValueId output : node->outputs) live_[output] = true;
    }
    for (const ValueId input : node->inputs) {
      if (input != no_value) live_[input] = true;
    }
  }
  std::reverse(nodes_.begin(), nodes_.end());
}

std::uint64_t Structure::tensor_colour(int tensor) const {
  const TensorDef& def = graph_.tensors[tensor];
  const Shape& shape = graph_.shape_of(tensor);
  std::uint64_t colour = mix(static_cast<int>(def.dtype), (def.is_output ? 2 : 0) + (def.constant ? 1 : 0));
  colour =
      mix(mix(colour, std::min(def.align, useful_align)), Layout{shape, def.strides, def.dtype}.unit_axis());
  for (const Expr& extent : shape) colour = mix(colour, extent.as_constant().value_or(-1));
  return colour;
}

void Structure::spread_forward() {
  for (const Node* node : nodes_) {
    std::uint64_t operands = 0;
    for (std::size_t position = 0; position < node->inputs.size(); ++position) {
      const ValueId input = node->inputs[position];
      if (input != no_value) operands += mix(colours_[input], role(*node, position));
    }
    for (const ValueId output : node->outputs) colours_[output] = mix(colours_[output], operands);
  }
}

void Structure::spread_backward() {
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    std::uint64_t results = 0;
    for (const ValueId output : (*node)->outputs) results = mix(results, colours_[output]);
    for (std::size_t position = 0; position < (*node)->inputs.size(); ++position) {
      const ValueId input = (*node)->inputs[position];
      if (input != no_value) colours_[input] += mix(results, role(**node, position));
    }
  }
}

void Structure::spread_through_symbols() {
  const auto for_each_use = [&](auto visit) {
    for (const TensorDef& tensor : graph_.tensors) {
      if (tensor.is_output || !is_live(tensor.value)) continue;
      const Shape& shape = graph_.values[tensor.value].shape;
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        if (const auto symbol = shape[axis].as_variable()) visit(colours_[tensor.value], axis, *symbol);
      }
    }
  };
  std::array<std::uint64_t, max_symbols> symbols{};
  for_each_use(
      [&](std::uint64_t colour, std::size_t axis, int symbol) { symbols[symbol] += mix(colour, axis); });
  for_each_use(
      [&](std::uint64_t& colour, std::size_t, int symbol) { colour = mix(colour, symbols[symbol]); });
}

}  // namespace kiln
