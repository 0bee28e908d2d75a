// Counts the arithmetic of GEMMs and attention.
#include "api/session/operations.h"

#include <algorithm>

namespace kiln {
namespace {

double visible_pairs(const AttentionOp& op, std::int64_t queries, std::int64_t keys) {
  double pairs = 0;
  for (std::int64_t query = 0; query < queries; ++query) {
    const std::int64_t diagonal = query + (op.bottom_right ? keys - queries : 0);
    const std::int64_t first = op.window_left < 0 ? 0 : std::max<std::int64_t>(diagonal - op.window_left, 0);
    const std::int64_t end = op.window_right < 0 ? keys : std::min(diagonal + op.window_right + 1, keys);
    pairs += static_cast<double>(std::max<std::int64_t>(end - first, 0));
  }
  return pairs;
}

}  // namespace

std::optional<double> count_operations(const Problem& problem, Values sizes) {
  using enum AttentionOp::Input;
  double total = 0;
  for (const Node& node : problem.nodes) {
    const auto extent = [&](int input, int axis) {
      return problem.values[node.inputs[input]].shape.end()[axis].evaluate(sizes);
    };
    const AttentionOp* attention = attention_of(node.op);
    if (std::holds_alternative<GroupedMatmulOp>(node.op)) return std::nullopt;
    if (std::holds_alternative<MatmulOp>(node.op)) {
      const std::int64_t results = element_count(problem.values[node.outputs[0]].shape).evaluate(sizes);
      total += 2.0 * static_cast<double>(results) * static_cast<double>(extent(0, -1));
    } else if (attention != nullptr) {
      for (const int input : {cu_seqlens_q, cu_seqlens_kv, seqlens_q, seqlens_kv, kv_starts, page_table, qv,
                              mask, mask_function}) {
        if (node.inputs[input] != no_value) return std::nullopt;
      }
      const std::int64_t per_pair = std::holds_alternative<AttentionBackwardOp>(node.op)
                                        ? 3 * extent(q, -1) + 2 * extent(v, -1)
                                        : extent(q, -1) + extent(v, -1);
      total += visible_pairs(*attention, extent(q, -3), extent(k, -3)) *
               static_cast<double>(2 * per_pair * extent(q, -4) * extent(q, -2));
    }
  }
  return total > 0 ? std::optional(total) : std::nullopt;
}

}  // namespace kiln
