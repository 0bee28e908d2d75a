// The canonical form of a graph: all that decides its kernels, and nothing else.
#include "jit/graph/problem.h"
#include <algorithm>
#include <iterator>
#include "jit/graph/layout.h"
#include "jit/graph/origins.h"
#include "jit/graph/structure.h"
#include "jit/support/fail.h"
#include "jit/support/format.h"
#include "jit/support/hash.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

// A float prints with the fewest digits that read back as it.
std::string attributes(const ConstantOp& op) { return fmt::format(" {}", op.number); }
std::string attributes(const PointwiseOp& /*op*/) { return ""; }
std::string attributes(const CastOp& op) { return fmt::format(" {}", dtype_name(op.dtype)); }
std::string attributes(const MatmulOp& op) { return fmt::format(" {}", dtype_name(op.operand_dtype)); }
std::string attributes(const ReduceOp& op) {
  return fmt::format(" {} axes={}", reduction_name(op.kind), join(op.axes, ","));
}
std::string attributes(const MergeOp& op) { return op.lse_base2 ? " base2" : ""; }
std::string attributes(const AttentionOp& op) {
  return fmt::format(" {} {} window={},{} scale={} softcap={}{}", dtype_name(op.operand_dtype),
                     op.bottom_right ? "bottom_right" : "top_left", op.window_left, op.window_right, op.scale,
                     op.softcap, op.lse_base2 ? " base2" : "");
}
std::string attributes(const AttentionBackwardOp& op) {
  return attributes(op.forward) + (op.deterministic ? " deterministic" : "");
}
std::string attributes(const GroupedMatmulOp& op) {
  return fmt::format(" {} form={}", dtype_name(op.operand_dtype), static_cast<int>(op.form));
}
std::string attributes(const DequantizeOp& op) {
  return fmt::format(" block={}{}", join(op.block, ","),
                     op.layout == ScaleLayout::swizzled ? " swizzled" : "");
}
std::string attributes(const QuantizeOp& op) {
  return fmt::format(" block={} {} {}", join(op.block, ","), dtype_name(op.dtype),
                     dtype_name(op.scale_dtype));
}
std::string attributes(const CallOp& op) {
  const DeviceFunction& function = op.function;
  return fmt::format(" {} {}", function.name, hash_fields({function.source, function.lto_ir}).hex());
}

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

}  // namespace

std::string op_text(const Op& op) {
  return std::string(op_name(op)) + std::visit([](const auto& each) { return attributes(each); }, op);
}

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
    append_values(text, node.inputs);
    text += " ->";
    append_values(text, node.outputs);
    text += '\n';
  }
  if (constraints.max_sms > 0) fmt::format_to(end, "max_sms={}\n", constraints.max_sms);
  if (constraints.batch_invariant) text += "batch_invariant\n";
  return text;
}

namespace {

// An element may be overwritten only by the thread that has just read it.
void check_alias(const GraphDef& graph, const Structure& structure, int output) {
  const int input = graph.tensors[output].alias;
  for (const Node& node : graph.nodes) {
    const auto is_live = [&](ValueId value) { return structure.is_live(value); };
    if (std::count(node.inputs.begin(), node.inputs.end(), graph.tensors[input].value) == 0) continue;
    if (std::none_of(node.outputs.begin(), node.outputs.end(), is_live)) continue;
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
      problem_.tensors[index].strides = stride_variables(result_.bindings[index]);
    }
    problem_.variable_count = static_cast<int>(result_.variables.size());
    return std::move(result_);
  }

 private:
  std::vector<int> ordered_outputs() const {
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
    Shape shape = graph_.values[like].shape;
    for (Expr& extent : shape) {
      for (const int symbol : extent.variables()) {
        if (sizes_[symbol] == 0) sizes_[symbol] = Expr::variable(add_variable(Expr::variable(symbol)));
      }
      extent = extent.substitute(sizes_);
    }
    problem_.values.push_back({std::move(shape), input, producer});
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

  std::vector<Expr> stride_variables(int binding) {
    const TensorDef& tensor = graph_.tensors[binding];
    const Shape& shape = graph_.shape_of(binding);
    const int unit_axis = Layout{shape, tensor.strides, tensor.dtype}.unit_axis();
    std::vector<Expr> strides;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (axis == unit_axis || shape[axis].as_constant() == 1) {
        strides.emplace_back(axis == unit_axis ? 1 : 0);
      } else {
        strides.push_back(Expr::variable(add_variable(tensor.strides[axis])));
      }
    }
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

CanonicalGraph canonicalize(const GraphDef& graph) { return Canonicalizer(graph).run(); }

}  // namespace kiln
