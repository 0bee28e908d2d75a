// Turns each op into tasks.
#include "jit/reference/evaluate.h"

#include <algorithm>

#include "jit/graph/origins.h"
#include "jit/reference/attention.h"
#include "jit/reference/call.h"
#include "jit/reference/groups.h"
#include "jit/reference/scaling.h"
#include "jit/support/math.h"
#include "reference/tasks.cuh"

namespace kiln::reference {
namespace {

static_assert(static_cast<int>(Function::identity) == static_cast<int>(PointwiseKind::identity));

// What one thread folds in one pass of a reduction.
constexpr i64 reduction_fan_in = 64;

// [..., head, position] as [..., position, head].
Array by_position(const Array& lse) { return lse.rank == 2 ? permute(lse, {1, 0}) : permute(lse, {0, 2, 1}); }

class Evaluation {
 public:
  Evaluation(const Instance& instance, bool wide_weights)
      : instance_(instance),
        processor_(instance.processor),
        graph_(instance.graph),
        wide_weights_(wide_weights),
        values_(graph_.values.size()) {
    for (std::size_t i = 0; i < instance.inputs.size(); ++i)
      values_[graph_.tensors[i].value] = instance.inputs[i];
    for (const Node& node : graph_.nodes) {
      for (const ValueId id : node.outputs)
        values_[id] = allocate(processor_, bounded_format, instance.shape(id));
      std::visit([&](const auto& op) { compute(op, node); }, node.op);
    }
  }

  Tensor result(ValueId id) const {
    if (values_[id].format.kind == Format::bounded) return values_[id];
    Tensor wide = allocate(processor_, bounded_format, extents_of(values_[id]));
    processor_.run(Copy{values_[id], wide}, wide.count());
    return wide;
  }

 private:
  Array input(const Node& node, std::size_t i) const {
    return i < node.inputs.size() && node.inputs[i] != no_value ? Array(values_[node.inputs[i]]) : Array{};
  }
  const Array& output(const Node& node, int i = 0) const { return values_[node.outputs[i]]; }
  std::vector<Array> arrays(List<ValueId> ids) const {
    std::vector<Array> result;
    for (const ValueId id : ids) result.push_back(values_[id]);
    return result;
  }

  // An operand of a product or of attention.
  Tensor operand(const Node& node, int i, DType dtype) const {
    const Tensor& value = values_[node.inputs[i]];
    if (value.format.kind != Format::bounded) return value;
    Tensor narrow = allocate(processor_, bounded_format, extents_of(value));
    processor_.run(Cast{format_of(dtype), value, narrow}, value.count());
    return narrow;
  }

  Tensor factor(const Node& product, int i, DType dtype) const {
    const ValueId id = product.inputs[i];
    if (made_by<DequantizeOp>(graph_, id))
      return as_scaled_factor(processor_, graph_, product, i, dtype, values_[id]);
    return is_result<QuantizeOp>(graph_, id, QuantizeOp::data) ? values_[id] : operand(product, i, dtype);
  }

  void compute(const ConstantOp& op, const Node& node) const {
    const Bounded exact{op.number, 0};
    processor_.upload(output(node).data, &exact, sizeof(exact));
  }

  void compute(const PointwiseOp& op, const Node& node) const {
    const Extents shape = extents_of(output(node));
    processor_.run(Pointwise{static_cast<Function>(op.kind), broadcast(input(node, 0), shape),
                             broadcast(input(node, 1), shape), output(node)},
                   output(node).count());
  }

  void compute(const CastOp& op, const Node& node) const {
    processor_.run(Cast{format_of(op.dtype), input(node, 0), output(node)}, output(node).count());
  }

  void compute(const CallOp& op, const Node& node) const {
    evaluate_call(processor_, op.function, arrays(node.inputs), output(node));
  }

  void compute(const MatmulOp& op, const Node& node) const {
    const Tensor a = factor(node, 0, op.operand_dtype), b = factor(node, 1, op.operand_dtype);
    const i64 depth = a.shape[a.rank - 1];
    Extents a_shape = extents_of(output(node)), b_shape = a_shape;
    a_shape.end()[-1] = b_shape.end()[-2] = depth;
    const Product task{Accumulation::of_products(depth, format_of(op.operand_dtype)), broadcast(a, a_shape),
                       broadcast(b, b_shape), output(node)};
    processor_.run(task, task.blocks());
  }

  void compute(const GroupedMatmulOp& op, const Node& node) const {
    multiply_groups(processor_, op, factor(node, 0, op.operand_dtype), factor(node, 1, op.operand_dtype),
                    input(node, GroupedMatmulOp::offsets), input(node, GroupedMatmulOp::bias), output(node));
  }

  void compute(const DequantizeOp& op, const Node& node) const {
    dequantize(processor_, op, input(node, 0), input(node, 1), output(node));
  }

  void compute(const QuantizeOp& op, const Node& node) const {
    quantize(processor_, op, input(node, 0), output(node, QuantizeOp::data),
             output(node, QuantizeOp::scales));
  }

  void compute(const ReduceOp& op, const Node& node) const {
    const Array x = input(node, 0);
    std::vector<int> order;
    for (int axis = 0; axis < x.rank; ++axis) {
      if (!std::binary_search(op.axes.begin(), op.axes.end(), axis)) order.push_back(axis);
    }
    order.insert(order.end(), op.axes.begin(), op.axes.end());
    reduce(op.kind, permute(x, order), output(node));
  }

  // Over the last axes of x, those that the result lacks.
  void reduce(Reduction kind, const Array& x, const Array& result) const {
    const i64 count = result.count();
    if (count == 0) return;
    i64 terms = x.count() / count;
    const Accumulation whole = Accumulation::tree(terms);
    Tensor source{x, nullptr};
    for (bool first = true, last = false; !last; first = false) {
      const i64 parts = larger(ceil_div(terms, reduction_fan_in), 1);
      last = parts == 1;
      const Tensor target =
          last ? Tensor{result, nullptr} : allocate(processor_, bounded_format, {count * parts});
      const Accumulation charged{first ? whole.of_terms : 0, last ? whole.of_result : 0};
      processor_.run(
          Reduce{kind == Reduction::sum, kind == Reduction::amax, charged, terms, parts, source, target},
          count * parts);
      source = target;
      terms = parts;
    }
  }

  // Only a backward pass's LSE may be computed and yet stay in f32.
  std::vector<Tensor> attention_inputs(const Node& node, DType dtype) const {
    std::vector<Tensor> inputs(node.inputs.size());
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (node.inputs[i] == no_value) continue;
      inputs[i] = i == AttentionBackwardOp::lse ? values_[node.inputs[i]] : operand(node, i, dtype);
    }
    return inputs;
  }

  void compute(const AttentionOp& op, const Node& node) const {
    const DType weights = op.operand_dtype == DType::e4m3 && wide_weights_ ? DType::f16 : op.operand_dtype;
    const Tensor probabilities =
        compute_attention(processor_, op, weights, {instance_, node},
                          attention_inputs(node, op.operand_dtype), arrays(node.outputs));
    reduce(Reduction::amax, probabilities, output(node, AttentionOp::probability_amax));
  }

  void compute(const AttentionBackwardOp& op, const Node& node) const {
    compute_gradients(processor_, op.forward, {instance_, node},
                      attention_inputs(node, op.forward.operand_dtype), arrays(node.outputs));
  }

  void compute(const MergeOp& op, const Node& node) const {
    const Merge task{.base2 = op.lse_base2,
                     .part_o = {input(node, 0), input(node, 2)},
                     .o = output(node, 0),
                     .part_lse = {by_position(input(node, 1)), by_position(input(node, 3))},
                     .lse = by_position(output(node, 1))};
    processor_.run(task, task.count());
  }

  const Instance& instance_;
  Processor& processor_;
  const GraphDef& graph_;
  bool wide_weights_;
  std::vector<Tensor> values_;
};

}  // namespace

std::vector<Tensor> evaluate(const Instance& instance, bool wide_weights) {
  const Evaluation evaluation(instance, wide_weights);
  std::vector<Tensor> outputs;
  for (const TensorDef& tensor : instance.graph.tensors) {
    if (tensor.is_output) outputs.push_back(evaluation.result(tensor.value));
  }
  return outputs;
}

}  // namespace kiln::reference
