// Follows values back through pointwise ops.
#include "jit/fusion/chain.h"

#include <algorithm>

namespace kiln {
namespace {

// An epilogue is unrolled over all of a thread's accumulators. Past these, it compiles slowly and spills.
constexpr int most_fused_ops = 24;
constexpr int most_fused_tensors = 6;

}  // namespace

Chain chain_of(const Problem& problem, const std::vector<Placement>& results) {
  Chain chain;
  std::vector<ValueId> pending;
  pending.reserve(results.size());
  for (const Placement& result : results) pending.push_back(result.value);
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    const int producer = problem.values[value].producer;
    if (producer < 0 || kind_of(problem.nodes[producer]) != FusionKind::pointwise ||
        is_dequantize(problem.nodes[producer])) {
      chain.leaves.insert(value);
    } else if (chain.nodes.insert(producer).second) {
      pending.insert(pending.end(), problem.nodes[producer].inputs.begin(),
                     problem.nodes[producer].inputs.end());
    }
  }
  return chain;
}

bool is_given(const Problem& problem, ValueId value) {
  const int producer = problem.values[value].producer;
  if (producer < 0) return true;
  const Node& node = problem.nodes[producer];
  return is_dequantize(node) && is_given(problem, node.inputs[0]) && is_given(problem, node.inputs[1]);
}

int last_anchor(const Problem& problem, const Placement& result) {
  int last = -1;
  for (const ValueId leaf : chain_of(problem, {result}).leaves) {
    if (!is_given(problem, leaf)) last = std::max(last, problem.values[leaf].producer);
  }
  return last;
}

FusionGroup copy_group(const Problem& problem, ValueId value, const Operand& from, const Operand& to) {
  return {.problem = &problem,
          .kind = FusionKind::pointwise,
          .shape = to.shape,
          .loads = {{value, from}},
          .stores = {{value, to}}};
}

bool can_fuse(const Problem& problem, const std::vector<Placement>& results, int gemms) {
  const Chain chain = chain_of(problem, results);
  return std::ssize(chain.nodes) <= most_fused_ops &&
         std::ssize(chain.leaves) - gemms + std::ssize(results) <= most_fused_tensors;
}

}  // namespace kiln
