// Turns each op into tasks.
#include "jit/reference/evaluate.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <utility>

#include "jit/graph/graph_def.h"
#include "jit/reference/arrays.h"
#include "jit/reference/attention.h"
#include "jit/reference/device/call.cuh"
#include "jit/reference/device/scaling.cuh"
#include "jit/reference/device/tasks.cuh"
#include "jit/reference/groups.h"
#include "jit/reference/views.h"
#include "jit/support/math.h"

namespace kiln::reference {

namespace {

// The run of K after which FP8 tensor cores hand their sum over to f32, which is when a kernel can scale it.
constexpr std::int64_t promotion_interval = 128;

BlockArray in_blocks(const Array& array, const std::vector<std::int64_t>& block, bool swizzled = false) {
  BlockArray result{with_batch(array, static_cast<int>(block.size()) + (swizzled ? 1 : 0)), {}, swizzled};
  std::copy(block.begin(), block.end(), result.block);
  return result;
}

bool is_e8m0(const GraphDef& graph, ValueId scales) {
  const TensorDef* input = input_of(graph, scales);
  return (input != nullptr ? input->dtype : quantized_dtype(graph, scales)) == DType::e8m0;
}

// Whether `holds` is true of each dequantize between an operand and its data.
template <class Predicate>
bool all_scales(const GraphDef& graph, ValueId operand, Predicate holds) {
  if (!made_by<DequantizeOp>(graph, operand)) return true;
  const Node& node = *producer_of(graph, operand);
  return holds(node) && all_scales(graph, node.inputs[0], holds);
}

bool scales_whole_sums(const GraphDef& graph, const Node& gemm, int position) {
  return all_scales(graph, gemm.inputs[position], [&](const Node& node) {
    return std::get<DequantizeOp>(node.op).block.end()[-1 - position] % promotion_interval == 0;
  });
}

void dequantize(Processor& processor, const DequantizeOp& op, const Array& data, const Array& scales,
                const Array& result) {
  const BlockArray blocks = in_blocks(scales, op.block, op.layout == ScaleLayout::swizzled);
  processor.run(Dequantize{data, blocks, result}, result.count());
}

void quantize(Processor& processor, const QuantizeOp& op, const Array& x, const Array& data,
              const Array& scales) {
  // A scalar is a block of one element.
  Tensor maxima{x.rank == 0 ? with_batch(x, 1) : x, nullptr};
  for (int axis = maxima.rank - 1; axis >= 0; --axis) {
    Extents shape = extents_of(maxima);
    const i64 block = x.rank == 0 || op.block[axis] == 0 ? shape[axis] : op.block[axis];
    shape[axis] = x.rank == 0 ? 1 : scales.shape[axis];
    const Tensor folded = allocate(processor, bounded_format, shape);
    processor.run(BlockMaximum{axis, block, maxima, folded}, folded.count());
    maxima = folded;
  }
  BlockArray blocks{maxima, {}, false};
  std::copy(op.block.begin(), op.block.end(), blocks.block);
  const bool exact = op.scale_dtype == DType::e8m0;
  processor.run(Quantize{format_of(op.dtype), exact, {}, blocks, scales}, scales.count());
  processor.run(Quantize{format_of(op.dtype), exact, x, blocks, data}, data.count());
}

// The dequantized operand of a GEMM at `position`, with the rounding that a kernel may give it.
Tensor as_scaled_operand(Processor& processor, const GraphDef& graph, const Node& gemm, int position,
                         DType operand_dtype, const Tensor& value) {
  const bool is_fp8 = dtype_bits(operand_dtype) == 8;
  if (is_fp8 && scales_whole_sums(graph, gemm, 0) && scales_whole_sums(graph, gemm, 1)) return value;
  const bool exact = all_scales(graph, gemm.inputs[position],
                                [&](const Node& node) { return is_e8m0(graph, node.inputs[1]); });
  Tensor loose = allocate(processor, bounded_format, extents_of(value));
  processor.run(AllowRounding{format_of(is_fp8 ? DType::bf16 : operand_dtype), exact, value, loose},
                value.count());
  return loose;
}

static_assert(static_cast<int>(Function::identity) == static_cast<int>(PointwiseKind::identity));

// What one thread folds in one pass of a reduction.
constexpr i64 reduction_fan_in = 64;

// [..., head, position] as [..., position, head].
Array by_position(const Array& lse) { return lse.rank == 2 ? permute(lse, {1, 0}) : permute(lse, {0, 2, 1}); }

template <class Kind>
constexpr bool is_view_op =
    llvm::is_one_of<Kind, ReshapeOp, TransposeOp, SliceOp, ConcatOp, GatherOp, ScatterOp>::value;

class Evaluation {
 public:
  Evaluation(const Instance& instance, bool p_in_f16)
      : instance_(instance),
        processor_(instance.processor),
        graph_(instance.graph),
        p_in_f16_(p_in_f16),
        values_(graph_.values.size()),
        integers_(values_) {
    for (std::size_t i = 0; i < instance.inputs.size(); ++i)
      values_[graph_.tensors[i].value] = instance.inputs[i];
    for (const Node& node : graph_.nodes) {
      // Attention evaluates these for each score.
      if (graph_.values[node.outputs[0]].score_use != ScoreUse::none) continue;
      for (const ValueId id : node.outputs)
        values_[id] = allocate(processor_, bounded_format, instance.shape(id));
      std::visit(
          [&](const auto& op) {
            if constexpr (is_view_op<std::decay_t<decltype(op)>>) {
              compute_view(node);
            } else {
              compute(op, node);
            }
          },
          node.op);
    }
  }

  Tensor result(const TensorDef& tensor) const {
    const Tensor& value = tensor.dtype == DType::i32 ? integer(tensor.value) : values_[tensor.value];
    if (value.format.kind == Format::bounded) return value;
    Tensor wide = allocate(processor_, bounded_format, extents_of(value));
    processor_.run(Copy{value, wide}, wide.count());
    return wide;
  }

 private:
  const Tensor& integer(ValueId id) const { return integers_[id].memory ? integers_[id] : values_[id]; }
  Array input(const Node& node, std::size_t i) const {
    return i < node.inputs.size() && node.inputs[i] != no_value ? Array(values_[node.inputs[i]]) : Array{};
  }
  const Array& output(const Node& node, int i = 0) const { return values_[node.outputs[i]]; }
  std::vector<Array> arrays(List<ValueId> ids) const {
    std::vector<Array> result;
    for (const ValueId id : ids) result.push_back(values_[id]);
    return result;
  }

  // An operand of a GEMM or of attention.
  Tensor operand(const Node& node, int i, DType dtype) const {
    const Tensor& value = values_[node.inputs[i]];
    if (value.format.kind != Format::bounded) return value;
    Tensor narrow = allocate(processor_, bounded_format, extents_of(value));
    processor_.run(Cast{format_of(dtype), value, narrow}, value.count());
    return narrow;
  }

  Tensor gemm_operand(const Node& gemm, int i, DType dtype) const {
    const ValueId id = gemm.inputs[i];
    if (made_by<DequantizeOp>(graph_, id))
      return as_scaled_operand(processor_, graph_, gemm, i, dtype, values_[id]);
    return is_result<QuantizeOp>(graph_, id, QuantizeOp::data) ? values_[id] : operand(gemm, i, dtype);
  }

  void compute(const ConstantOp& op, const Node& node) const {
    const Bounded exact{op.number, 0};
    processor_.upload(output(node).data, &exact, sizeof(exact));
  }

  void compute(const IotaOp& op, const Node& node) {
    const Tensor& exact = integers_[node.outputs[0]] =
        allocate(processor_, bounded_format, extents_of(output(node)));
    processor_.run(Iota{op.axis, exact}, exact.count());
    processor_.run(Cast{format_of(DType::f32), exact, output(node)}, exact.count());
  }

  static void compute(const ScoreOp& /*op*/, const Node& /*node*/) {}
  static void compute(const ScoreIndexOp& /*op*/, const Node& /*node*/) {}

  void compute(const PointwiseOp& op, const Node& node) {
    const Extents shape = extents_of(output(node));
    const auto run = [&](bool in_integers, const Array& result) {
      const auto operand = [&](std::size_t i) {
        const bool is_exact = (in_integers || always_reads_integers(node)) && i < node.inputs.size() &&
                              reads_integer(graph_, node, i);
        return broadcast(is_exact ? Array(integer(node.inputs[i])) : input(node, i), shape);
      };
      processor_.run(
          Pointwise{static_cast<Function>(op.kind), in_integers, operand(0), operand(1), operand(2), result},
          result.count());
    };
    run(false, output(node));
    if (graph_.values[node.outputs[0]].is_integer && !is_predicate(node))
      run(true, integers_[node.outputs[0]] = allocate(processor_, bounded_format, shape));
  }

  // An integer's value in f32 is then that of its exact one.
  void compute_view(const Node& node) {
    const ValueId id = node.outputs[0];
    const bool is_integer = graph_.values[id].is_integer;
    std::vector<Tensor> inputs;
    for (const ValueId input : node.inputs) {
      const bool is_index = indexed_axis(node.op) && inputs.size() == 1;
      inputs.push_back(is_integer || is_index ? integer(input) : values_[input]);
    }
    const Tensor result = evaluate_view(instance_, node, inputs);
    if (!is_integer || result.format.kind != Format::bounded) return static_cast<void>(values_[id] = result);
    integers_[id] = result;
    processor_.run(Cast{format_of(DType::f32), result, output(node)}, result.count());
  }

  void compute(const CastOp& op, const Node& node) const {
    processor_.run(Cast{format_of(op.dtype), input(node, 0), output(node)}, output(node).count());
  }

  void compute(const CallOp& op, const Node& node) const {
    const Array& result = output(node);
    Call task{.count = static_cast<int>(node.inputs.size()), .result = result};
    for (int i = 0; i < task.count; ++i) task.operands[i] = broadcast(input(node, i), extents_of(result));
    const CalledFunction called{op.function, node.inputs.size()};
    processor_.run(task, result.count(), &called);
  }

  void compute(const MatmulOp& op, const Node& node) const {
    const Tensor a = gemm_operand(node, 0, op.operand_dtype), b = gemm_operand(node, 1, op.operand_dtype);
    const i64 k = a.shape[a.rank - 1];
    Extents a_shape = extents_of(output(node)), b_shape = a_shape;
    a_shape.end()[-1] = b_shape.end()[-2] = k;
    Accumulation accumulation = Accumulation::of_products(k, format_of(op.operand_dtype));
    if (op.precision == Precision::tf32) accumulation.of_terms += 2 * Accumulation::tf32_truncation;
    const Matmul task{accumulation, broadcast(a, a_shape), broadcast(b, b_shape), output(node)};
    processor_.run(task, task.blocks());
  }

  void compute(const GroupedMatmulOp& op, const Node& node) const {
    multiply_groups(processor_, op, gemm_operand(node, 0, op.operand_dtype),
                    gemm_operand(node, 1, op.operand_dtype), input(node, GroupedMatmulOp::offsets),
                    input(node, GroupedMatmulOp::bias), output(node));
  }

  void compute(const DequantizeOp& op, const Node& node) const {
    dequantize(processor_, op, input(node, 0), input(node, 1), output(node));
  }

  void compute(const QuantizeOp& op, const Node& node) const {
    quantize(processor_, op, input(node, 0), output(node, QuantizeOp::data),
             output(node, QuantizeOp::scales));
  }

  void compute(const ReduceOp& op, const Node& node) const {
    reduce(op.kind, input(node, 0), op.axes, output(node));
  }

  void reduce(Reduction kind, const Array& x, const std::vector<int>& axes, const Array& result) const {
    std::vector<int> order;
    for (int axis = 0; axis < x.rank; ++axis) {
      if (!std::binary_search(axes.begin(), axes.end(), axis)) order.push_back(axis);
    }
    order.insert(order.end(), axes.begin(), axes.end());
    reduce(kind, permute(x, order), result);
  }

  // Over the last axes of x, those that the result lacks.
  void reduce(Reduction kind, const Array& x, const Array& result) const {
    const i64 count = result.count();
    if (count == 0) return;
    i64 terms = x.count() / count;
    const Accumulation whole = Accumulation::tree(terms);
    const i64 divisor = kind == Reduction::mean ? terms : -1;
    const Function fold = kind == Reduction::sum || kind == Reduction::mean ? Function::add
                          : kind == Reduction::min                          ? Function::min
                                                                            : Function::max;
    Tensor source{x, nullptr};
    for (bool first = true, last = false; !last; first = false) {
      const i64 parts = larger(ceil_div(terms, reduction_fan_in), 1);
      last = parts == 1;
      const Tensor target =
          last ? Tensor{result, nullptr} : allocate(processor_, bounded_format, {count * parts});
      const Accumulation charged{first ? whole.of_terms : 0, last ? whole.of_result : 0};
      processor_.run(
          Reduce{fold, kind == Reduction::amax, last ? divisor : -1, charged, terms, parts, source, target},
          count * parts);
      source = target;
      terms = parts;
    }
  }

  // Only a backward pass's LSE may be computed and yet stay in f32.
  AttentionInputs attention_inputs(const Node& node, DType dtype) const {
    std::vector<Tensor> inputs(AttentionOp::bias);
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (node.inputs[i] == no_value) continue;
      inputs[i] = i == AttentionOp::saved_lse ? values_[node.inputs[i]] : operand(node, i, dtype);
    }
    const auto leaf = [&](ValueId id) { return ScoreLeaf{values_[id], integer(id)}; };
    return {{instance_, node}, std::move(inputs), {instance_, node, leaf}};
  }

  void compute(const AttentionOp& op, const Node& node) const {
    const DType p_dtype = op.operand_dtype == DType::e4m3 && p_in_f16_ ? DType::f16 : op.operand_dtype;
    const Tensor probabilities = compute_attention(
        processor_, op, p_dtype, attention_inputs(node, op.operand_dtype), arrays(node.outputs));
    reduce(Reduction::amax, probabilities, output(node, AttentionOp::probability_amax));
  }

  void compute(const AttentionBackwardOp& op, const Node& node) const {
    std::vector<Array> results = arrays(node.outputs);
    const AttentionInputs inputs = attention_inputs(node, op.forward.operand_dtype);
    if (results.size() <= AttentionBackwardOp::dbias)
      return compute_gradients(processor_, op.forward, inputs, results);

    const Array &q = inputs.tensors[AttentionOp::q], &k = inputs.tensors[AttentionOp::k];
    const Tensor each =
        allocate(processor_, bounded_format, {q.shape[0], q.shape[2], q.shape[1], k.shape[1]});
    const Array dbias = std::exchange(results.back(), each);
    compute_gradients(processor_, op.forward, inputs, results);
    std::vector<int> shared;
    for (int axis = 0; axis < each.rank; ++axis) {
      if (with_batch(dbias, each.rank).shape[axis] == 1) shared.push_back(axis);
    }
    reduce(Reduction::sum, each, shared, dbias);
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
  bool p_in_f16_;
  std::vector<Tensor> values_;
  std::vector<Tensor> integers_;  // where a value in i32 may differ from that in f32
};

}  // namespace

std::vector<Tensor> evaluate(const Instance& instance, bool p_in_f16) {
  const Evaluation evaluation(instance, p_in_f16);
  std::vector<Tensor> outputs;
  for (const TensorDef& tensor : instance.graph.tensors) {
    if (tensor.is_output) outputs.push_back(evaluation.result(tensor));
  }
  return outputs;
}

}  // namespace kiln::reference
