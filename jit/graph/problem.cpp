// The canonical form of a graph: all that decides its kernels, and nothing else.
#include "jit/graph/problem.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "jit/graph/layout.h"
#include "jit/graph/ops/definition.h"
#include "jit/support/fail.h"
#include "jit/support/format.h"
#include "jit/support/hash.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

void append_values(std::string& text, const std::vector<ValueId>& values) {
  for (const ValueId value : values) text += value == no_value ? " -" : " %" + std::to_string(value);
}

void append_sizes(std::string& text, const std::vector<Expr>& sizes) {
  text += " [";
  for (const Expr& size : sizes) {
    if (&size != sizes.data()) text += ',';
    text += size.to_string();
  }
  text += ']';
}

bool is_commutative(const Op& op) {
  const auto* pointwise = std::get_if<PointwiseOp>(&op);
  if (pointwise == nullptr) return false;
  const PointwiseKind kind = pointwise->kind;
  return kind == PointwiseKind::add || kind == PointwiseKind::mul || kind == PointwiseKind::max ||
         kind == PointwiseKind::min;
}

// SplitMix64's finaliser. It decides the canonical order, so changing it changes every stored problem's key.
std::uint64_t mix(std::uint64_t seed, std::uint64_t more) {
  std::uint64_t bits = seed * 0x9e3779b97f4a7c15 + more + 1;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

std::uint64_t role(const Node& node, std::size_t position) { return is_commutative(node.op) ? 0 : position; }

// Ranks the parts of a graph by their place in it, whatever their names and the order they were written in.
// Colour refinement: each value's hash takes in those of its operands, of its readers and of the inputs that
// share its symbols. Parts that still tie stay in the order written, which at worst costs a cache miss.
class Structure {
 public:
  using Rank = std::pair<int, std::uint64_t>;  // the longest path from an input, then the hash

  explicit Structure(const GraphDef& graph);

  // Whether an output depends on it.
  bool is_live(ValueId value) const { return value != no_value && live_[value]; }
  Rank value_rank(ValueId value) const { return {depths_[value], colours_[value]}; }
  Rank output_rank(int tensor) const;

  // The node's op, less the attributes that only its dead results depend on.
  Op live_op(const Node& node) const;

 private:
  void find_live_nodes();
  std::uint64_t tensor_colour(int tensor) const;
  void spread_forward();
  void spread_backward();
  void spread_through_symbols();

  const GraphDef& graph_;
  std::vector<bool> live_;
  std::vector<const Node*> nodes_;  // the live ones, in order
  std::vector<int> depths_;
  std::vector<std::uint64_t> colours_;
};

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

// An element may be overwritten only by the thread that has just read it.
void check_alias(const GraphDef& graph, const Structure& structure, int output) {
  const int input = graph.tensors[output].alias;
  for (const Node& node : graph.nodes) {
    const auto is_live = [&](ValueId value) { return structure.is_live(value); };
    if (std::count(node.inputs.begin(), node.inputs.end(), graph.tensors[input].value) == 0) continue;
    if (std::none_of(node.outputs.begin(), node.outputs.end(), is_live)) continue;
    if (std::holds_alternative<ScatterOp>(node.op) && node.outputs[0] == graph.tensors[output].value)
      continue;
    const bool elementwise = std::holds_alternative<PointwiseOp>(node.op) ||
                             std::holds_alternative<CastOp>(node.op) ||
                             std::holds_alternative<CallOp>(node.op);
    if (elementwise && graph.values[node.outputs[0]].shape == graph.shape_of(output)) continue;
    fail(ErrorCode::invalid_graph,
         "output {}: it cannot overwrite {}, which {} {}; only pointwise ops of the output's shape may read "
         "an alias",
         quote(graph.tensor_names[output]), quote(graph.tensor_names[input]), op_name(node.op),
         elementwise ? "broadcasts" : "reads");
  }
}

// A scatter writes only its updates, so all else must be in place already.
void check_scatter(const GraphDef& graph, const Structure& structure, const Node& scatter) {
  const ValueId data = scatter.inputs[0], result = scatter.outputs[0];
  const int input = graph.values[data].input;
  std::ptrdiff_t uses = 0;
  bool is_in_place = false;
  for (const TensorDef& tensor : graph.tensors) {
    uses += tensor.is_output && (tensor.value == result || tensor.value == data) ? 1 : 0;
    is_in_place = is_in_place || (tensor.value == result && tensor.alias == input);
  }
  for (const Node& node : graph.nodes) {
    if (std::any_of(node.outputs.begin(), node.outputs.end(),
                    [&](ValueId id) { return structure.is_live(id); }))
      uses += std::count_if(node.inputs.begin(), node.inputs.end(),
                            [&](ValueId id) { return id == data || id == result; });
  }
  if (!is_in_place || uses != 2) {
    fail(ErrorCode::invalid_graph,
         "scatter: it works in place, so its result must be one output whose alias is {}, and no other op or "
         "output may read either",
         quote(graph.tensor_names[input]));
  }
}

class Canonicalizer {
 public:
  explicit Canonicalizer(const GraphDef& graph)
      : graph_(graph), structure_(graph), renamed_(graph.values.size(), no_value), copies_(renamed_) {}

  CanonicalGraph run() && {
    const std::vector<int> outputs = ordered_outputs();
    std::vector<ValueId> stored;
    stored.reserve(outputs.size());
    for (const int output : outputs) stored.push_back(computed(graph_.tensors[output].value));
    for (std::size_t index = 0; index < outputs.size(); ++index) add_tensor(outputs[index], stored[index]);

    problem_.constraints = graph_.constraints;
    problem_.size_count = static_cast<int>(result_.variables.size());
    for (std::size_t index = 0; index < problem_.tensors.size(); ++index) {
      problem_.tensors[index].strides = stride_variables(static_cast<int>(index));
    }
    problem_.variable_count = static_cast<int>(result_.variables.size());
    return std::move(result_);
  }

 private:
  std::vector<int> ordered_outputs() const {
    for (const Node& node : graph_.nodes) {
      if (std::holds_alternative<ScatterOp>(node.op) && structure_.is_live(node.outputs[0]))
        check_scatter(graph_, structure_, node);
    }
    std::vector<int> outputs;
    for (int index = 0; index < std::ssize(graph_.tensors); ++index) {
      if (graph_.tensors[index].is_output) outputs.push_back(index);
      if (graph_.tensors[index].alias >= 0) check_alias(graph_, structure_, index);
    }
    if (outputs.empty()) fail(ErrorCode::invalid_graph, "the graph {} has no output", quote(graph_.name));
    std::stable_sort(outputs.begin(), outputs.end(),
                     [&](int a, int b) { return structure_.output_rank(a) < structure_.output_rank(b); });
    return outputs;
  }

  // The value that an output stores: an input or a constant goes through a copy.
  ValueId computed(ValueId value) {
    visit(value);
    if (!input_of(graph_, value) && !made_by<ConstantOp>(graph_, value)) return renamed_[value];
    if (copies_[value] == no_value) {
      copies_[value] = add_value(value, -1, static_cast<int>(problem_.nodes.size()));
      problem_.nodes.push_back({PointwiseOp{PointwiseKind::identity}, {renamed_[value]}, {copies_[value]}});
    }
    return copies_[value];
  }

  // Recurses at most max_ops deep, and enters each node once.
  void visit(ValueId value) {
    if (value == no_value || renamed_[value] != no_value) return;
    const ValueDef& def = graph_.values[value];
    if (def.input >= 0) {
      renamed_[value] = add_value(value, static_cast<int>(problem_.tensors.size()), -1);
      add_tensor(def.input, renamed_[value]);
      return;
    }
    const Node& node = graph_.nodes[def.producer];
    if (is_commutative(node.op) &&
        structure_.value_rank(node.inputs[1]) > structure_.value_rank(node.inputs[0])) {
      visit(node.inputs[1]);
    }
    for (const ValueId input : node.inputs) visit(input);
    add_node(node);
  }

  void add_node(const Node& node) {
    Node copy{structure_.live_op(node), node.inputs, node.outputs};
    for (ValueId& input : copy.inputs) input = input == no_value ? no_value : renamed_[input];
    if (is_commutative(node.op)) std::sort(copy.inputs.begin(), copy.inputs.end());
    for (ValueId& output : copy.outputs) {
      if (structure_.is_live(output))
        renamed_[output] = add_value(output, -1, static_cast<int>(problem_.nodes.size()));
      output = renamed_[output];
    }
    problem_.nodes.push_back(std::move(copy));
  }

  ValueId add_value(ValueId like, int input, int producer) {
    ValueDef& value = problem_.values.emplace_back(graph_.values[like]);
    value.input = input;
    value.producer = producer;
    for (Expr& extent : value.shape) {
      for (const int symbol : extent.variables()) {
        if (sizes_[symbol] == 0) sizes_[symbol] = Expr::variable(add_variable(Expr::variable(symbol)));
      }
      extent = extent.substitute(sizes_);
    }
    return static_cast<ValueId>(problem_.values.size()) - 1;
  }

  void add_tensor(int binding, ValueId value) {
    const TensorDef& tensor = graph_.tensors[binding];
    // Overwriting an input that nothing reads is a plain write.
    const ValueId aliased = tensor.alias < 0 ? no_value : renamed_[graph_.tensors[tensor.alias].value];
    problem_.tensors.push_back({value,
                                tensor.is_output,
                                tensor.dtype,
                                {},
                                std::min(tensor.align, useful_align),
                                tensor.constant,
                                aliased == no_value ? -1 : problem_.values[aliased].input});
    result_.bindings.push_back(binding);
  }

  // A reshape can join two axes in place only if it knows that one steps over the whole of the other.
  std::vector<Expr> stride_variables(int index) {
    const int binding = result_.bindings[index];
    const TensorDef& tensor = graph_.tensors[binding];
    const Shape& shape = graph_.shape_of(binding);
    const int unit_axis = Layout{shape, tensor.strides, tensor.dtype}.unit_axis();
    const bool reshapes = std::any_of(problem_.nodes.begin(), problem_.nodes.end(), [](const Node& node) {
      return std::holds_alternative<ReshapeOp>(node.op);
    });
    std::vector<std::optional<Expr>> known(shape.size());
    const auto stride_of = [&](const auto& self, int axis) -> Expr {
      if (axis == unit_axis || shape[axis] == 1) return axis == unit_axis ? 1 : 0;
      for (int inner = 0; reshapes && !known[axis] && inner < std::ssize(shape); ++inner) {
        if (shape[inner] != 1 &&
            tensor.strides[axis].exact_quotient(tensor.strides[inner] * shape[inner]) == 1)
          known[axis] = self(self, inner) * problem_.shape_of(index)[inner];
      }
      if (!known[axis]) known[axis] = Expr::variable(add_variable(tensor.strides[axis]));
      return *known[axis];
    };
    std::vector<Expr> strides(shape.size());
    for (int axis = 0; axis < std::ssize(shape); ++axis) strides[axis] = stride_of(stride_of, axis);
    return strides;
  }

  int add_variable(const Expr& meaning) {
    result_.variables.push_back(meaning);
    return static_cast<int>(result_.variables.size()) - 1;
  }

  const GraphDef& graph_;
  const Structure structure_;
  std::vector<ValueId> renamed_;  // for each value of the graph, that of the problem
  std::vector<ValueId> copies_;
  std::vector<Expr> sizes_ = std::vector<Expr>(graph_.symbols.size());  // for each symbol, its variable, or 0
  CanonicalGraph result_;
  Problem& problem_ = result_.problem;
};

}  // namespace

std::string Problem::text() const {
  std::string text;
  const auto end = std::back_inserter(text);
  for (const TensorDef& tensor : tensors) {
    fmt::format_to(end, "{} %{} {}", tensor.is_output ? "output" : "input", tensor.value,
                   dtype_name(tensor.dtype));
    append_sizes(text, values[tensor.value].shape);
    append_sizes(text, tensor.strides);
    fmt::format_to(end, " align={}{}", tensor.align, tensor.constant ? " constant" : "");
    if (tensor.alias >= 0) fmt::format_to(end, " alias={}", tensor.alias);
    text += '\n';
  }
  for (const Node& node : nodes) {
    text += op_text(node.op);
    const OpDefinition& definition = definition_of(node.op);
    std::vector<ValueId> inputs = node.inputs;
    while (inputs.size() > definition.keyed_inputs && inputs.back() == no_value) inputs.pop_back();
    append_values(text, inputs);
    text += " ->";
    append_values(text, node.outputs);
    if (definition.takes_shape) append_sizes(text, values[node.outputs[0]].shape);
    text += '\n';
  }
  if (constraints.max_sms > 0) fmt::format_to(end, "max_sms={}\n", constraints.max_sms);
  if (constraints.batch_invariant) text += "batch_invariant\n";
  return text;
}

CanonicalGraph canonicalize(const GraphDef& graph) { return Canonicalizer(graph).run(); }

}  // namespace kiln
