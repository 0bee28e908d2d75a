// Writes a graph file as a person would lay it out: one line for each tensor and op.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "jit/graph/graph_def.h"
#include "jit/graph/ops/function.h"
#include "jit/support/format.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

std::string field(std::string_view key, std::string_view value) {
  return fmt::format(", \"{}\": {}", key, value);
}

// Numbers are read as doubles and then rounded, so the shortest form must survive both steps.
std::string number(float value) {
  if (value == 0 && std::signbit(value)) return "-0.0";
  const std::string shortest = fmt::format("{}", value);
  double read = 0;
  std::from_chars(shortest.data(), shortest.data() + shortest.size(), read);
  return static_cast<float>(read) == value ? shortest : fmt::format("{}", static_cast<double>(value));
}

std::string block(const std::vector<std::string>& lines, std::string_view brackets) {
  if (lines.empty()) return std::string(brackets);
  return fmt::format("{}\n    {}\n  {}", brackets[0], join(lines, ",\n    "), brackets[1]);
}

class Writer {
 public:
  explicit Writer(const GraphDef& graph) : graph_(graph), operands_(graph.values.size()) {
    for (const Node& node : graph.nodes) {
      if (const auto* constant = std::get_if<ConstantOp>(&node.op))
        operands_[node.outputs[0]] = number(constant->number);
    }
    for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
      std::string& operand = operands_[graph.tensors[index].value];
      if (operand.empty()) operand = quote(graph.tensor_names[index]);
    }
    int serial = 0;
    for (std::string& operand : operands_) {
      while (operand.empty()) {
        const std::string name = fmt::format("t{}", serial++);
        if (std::count(graph.tensor_names.begin(), graph.tensor_names.end(), name) == 0)
          operand = quote(name);
      }
    }
  }

  std::string write() const {
    std::vector<std::string> inputs, ops, outputs;
    for (int index = 0; index < std::ssize(graph_.tensors); ++index) {
      (graph_.tensors[index].is_output ? outputs : inputs).push_back(tensor(index));
    }
    for (const Node& node : graph_.nodes) {
      if (!std::holds_alternative<ConstantOp>(node.op)) ops.push_back(op(node));
    }
    const std::string dims = join(graph_.dims, ", ", [](const auto& entry) {
      return fmt::format("{}: [{}]", quote(entry.first), join(entry.second));
    });
    const std::vector<std::string> functions = write_functions(graph_);
    const std::string code =
        functions.empty() ? "" : fmt::format("  \"functions\": {},\n", block(functions, "{}"));
    return fmt::format(
        "{{\n  \"name\": {},\n  \"dims\": {{{}}},\n{}  \"inputs\": {},\n  \"ops\": {},\n  \"outputs\": "
        "{}\n}}\n",
        quote(graph_.name), dims, constraints() + code, block(inputs, "{}"), block(ops, "[]"),
        block(outputs, "{}"));
  }

 private:
  std::string constraints() const {
    const auto [max_sms, batch_invariant] = graph_.constraints;
    if (max_sms == 0 && !batch_invariant) return "";
    return fmt::format("  \"constraints\": {{\"max_sms\": {}, \"batch_invariant\": {}}},\n", max_sms,
                       batch_invariant);
  }

  std::string sizes(const std::vector<Expr>& list) const {
    const auto size = [&](const Expr& each) {
      return each.as_variable() ? quote(each.to_string(graph_.symbols)) : each.to_string();
    };
    return "[" + join(list, ", ", size) + "]";
  }

  std::string operands(List<ValueId> values) const {
    return "[" + join(values, ", ", [&](ValueId value) { return operands_[value]; }) + "]";
  }

  std::string tensor(int index) const {
    const TensorDef& def = graph_.tensors[index];
    const Shape& shape = graph_.shape_of(index);
    const std::string name = quote(graph_.tensor_names[index]);
    std::string text = fmt::format("{}: {{\"dtype\": \"{}\"", name, dtype_name(def.dtype));
    if (!def.is_output) text += field("shape", sizes(shape));
    if (def.strides != row_major_strides(shape)) text += field("stride", sizes(def.strides));
    if (graph_.declares_align[index]) text += field("align", std::to_string(def.align));
    if (def.constant) text += field("constant", "true");
    if (def.alias >= 0) text += field("alias", quote(graph_.tensor_names[def.alias]));
    if (operands_[def.value] != name) text += field("value", operands_[def.value]);
    return text + "}";
  }

  std::string op(const Node& node) const {
    // Attention and grouped products name their further inputs in attributes.
    std::vector<ValueId> listed = node.inputs;
    if (std::holds_alternative<AttentionOp>(node.op) || std::holds_alternative<AttentionBackwardOp>(node.op))
      listed.erase(listed.begin() + AttentionOp::cu_seqlens_q, listed.begin() + AttentionOp::input_count);
    if (std::holds_alternative<GroupedMatmulOp>(node.op)) listed.pop_back();
    return fmt::format("{{\"op\": \"{}\", \"in\": {}, \"out\": {}{}}}", op_name(node.op), operands(listed),
                       operands(node.outputs),
                       std::visit([&](const auto& each) { return attributes(each, node); }, node.op));
  }

  static std::string attributes(const ConstantOp& /*op*/, const Node&) { return ""; }
  static std::string attributes(const PointwiseOp& /*op*/, const Node&) { return ""; }
  static std::string attributes(const MatmulOp& /*op*/, const Node&) { return ""; }
  static std::string attributes(const CastOp& cast, const Node&) {
    return field("dtype", quote(dtype_name(cast.dtype)));
  }
  static std::string attributes(const CallOp& call, const Node&) {
    return field("function", quote(call.function.name));
  }
  static std::string attributes(const MergeOp& merge, const Node&) {
    return merge.lse_base2 ? field("lse_base", "2") : "";
  }

  std::string attributes(const GroupedMatmulOp& /*op*/, const Node& node) const {
    const ValueId bias = node.inputs[GroupedMatmulOp::bias];
    return bias == no_value ? "" : field("bias", operands_[bias]);
  }

  static std::string attributes(const DequantizeOp& dequantize, const Node&) {
    return field("block", "[" + join(dequantize.block) + "]") +
           (dequantize.layout == ScaleLayout::swizzled ? field("layout", quote("swizzled")) : "");
  }

  static std::string attributes(const QuantizeOp& quantize, const Node&) {
    return field("block", "[" + join(quantize.block) + "]") +
           field("dtype", quote(dtype_name(quantize.dtype))) +
           field("scale_dtype", quote(dtype_name(quantize.scale_dtype)));
  }

  static std::string attributes(const ReduceOp& reduce, const Node&) {
    return field("kind", quote(reduction_name(reduce.kind))) +
           (reduce.axes.empty() ? "" : field("axes", "[" + join(reduce.axes) + "]"));
  }

  std::string attributes(const AttentionOp& attention, const Node& node) const {
    std::string text;
    if (attention.window_right == 0)
      text += field("causal", quote(attention.bottom_right ? "bottom_right" : "top_left"));
    if (attention.window_left >= 0 || attention.window_right > 0) {
      text += field("window", fmt::format("[{}, {}]", attention.window_left, attention.window_right));
    }
    text += field("scale", number(attention.scale));
    if (attention.softcap != 0) text += field("softcap", number(attention.softcap));
    if (attention.lse_base2) text += field("lse_base", "2");
    for (int input = AttentionOp::cu_seqlens_q; input < AttentionOp::input_count; ++input) {
      if (node.inputs[input] != no_value)
        text += field(attention_input_names[input], operands_[node.inputs[input]]);
    }
    return text;
  }

  std::string attributes(const AttentionBackwardOp& backward, const Node& node) const {
    return attributes(backward.forward, node) +
           (backward.deterministic ? field("deterministic", "true") : "");
  }

  const GraphDef& graph_;
  std::vector<std::string> operands_;  // for each value, how the file refers to it
};

}  // namespace

std::string Graph::to_json() const { return Writer(*def_).write(); }

}  // namespace kiln
