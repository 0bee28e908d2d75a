// The text of a problem, which its keys are hashed from.
#include "jit/graph/problem.h"

#include <iterator>

#include "jit/support/format.h"
#include "jit/support/hash.h"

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

}  // namespace kiln
