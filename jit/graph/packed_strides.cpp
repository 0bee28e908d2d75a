// The rule for the strides of the [tokens, heads, dim] tensors that sdpa_backward reads and writes.
#include "jit/graph/packed_strides.h"

#include <algorithm>
#include <optional>

#include "jit/support/format.h"

namespace kiln {

bool has_packed_strides(const Dataflow& graph, ValueId value, bool is_output) {
  // The op's other inputs and results have fewer axes.
  if (graph.values[value].shape.size() != 3) return false;
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    if (!std::holds_alternative<AttentionBackwardOp>(node.op)) return false;
    if (node.inputs[AttentionOp::cu_seqlens_q] == no_value) return false;
    const std::vector<ValueId>& values = is_output ? node.outputs : node.inputs;
    return std::find(values.begin(), values.end(), value) != values.end();
  });
}

std::string packed_stride_fault(const Layout& layout, int align, std::span<const std::int64_t> symbols) {
  const auto known = [&](const Expr& size) {
    return symbols.empty() ? size.as_constant() : size.evaluate(symbols);
  };
  const std::int64_t tokens = known(layout.shape[0]).value_or(2);
  const std::int64_t heads = layout.shape[1].evaluate({}), size = layout.shape[2].evaluate({});
  if (tokens == 0) return "";
  if (layout.strides[2] != 1) return "a packed tensor's element stride must be 1";

  // Nothing steps by the stride of a single head or token.
  const std::optional<std::int64_t> head = heads > 1 ? known(layout.strides[1]) : size;
  const bool has_token = tokens > 1 && known(layout.strides[0]);
  const std::int64_t token = has_token ? known(layout.strides[0]).value_or(0) : 0;
  const auto broken = [](const char* which, std::int64_t stride, const std::string& rule) {
    return fmt::format("the {} stride is {} elements, but a packed tensor's must be {}", which, stride, rule);
  };
  if (head && *head < size) return broken("head", *head, fmt::format("at least the head size, {}", size));
  if (has_token && token / heads < head.value_or(size)) {
    return broken("token", token,
                  fmt::format("at least heads x head stride, {} x {}", heads, head.value_or(size)));
  }
  const int unit = useful_align * 8 / dtype_bits(layout.dtype);
  if (heads > 1 && head.value_or(0) % unit != 0) return broken("head", *head, "a multiple of 16 bytes");
  if (token % unit != 0) return broken("token", token, "a multiple of 16 bytes");
  if (align < useful_align)
    return fmt::format("align is {}, but a packed tensor's must be at least 16", align);
  return "";
}

}  // namespace kiln
