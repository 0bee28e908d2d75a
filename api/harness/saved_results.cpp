// Evaluates the graph up to a backward node, with the forward op in its place.
#include "api/harness/saved_results.h"

#include "jit/reference/evaluate.h"

namespace kiln::harness {

std::vector<reference::Tensor> saved_results(const reference::Instance& instance, const Node& backward) {
  const GraphDef& graph = instance.graph;
  GraphDef forward = graph;
  forward.nodes.resize(&backward - graph.nodes.data());
  forward.tensors.resize(instance.inputs.size());
  Node node{std::get<AttentionBackwardOp>(backward.op).forward, backward.inputs, {}};
  node.inputs.resize(AttentionOp::input_count);
  for (const Shape& shape : {graph.values[backward.inputs[AttentionBackwardOp::o]].shape,
                             graph.values[backward.inputs[AttentionBackwardOp::lse]].shape, Shape()}) {
    node.outputs.push_back(static_cast<ValueId>(forward.values.size()));
    forward.values.push_back({.shape = shape, .producer = static_cast<int>(forward.nodes.size())});
  }
  for (const int result : {AttentionOp::o, AttentionOp::lse})
    forward.tensors.push_back({.value = node.outputs[result], .is_output = true});
  forward.nodes.push_back(std::move(node));
  return reference::evaluate({instance.processor, forward, instance.symbols, instance.inputs});
}

}  // namespace kiln::harness
