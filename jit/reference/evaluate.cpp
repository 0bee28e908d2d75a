// Turns each op into tasks.
#include "jit/reference/evaluate.h"

#include <algorithm>
#include <array>
#include <map>

#include "jit/reference/attention_backward.h"
#include "jit/reference/call.h"
#include "jit/reference/groups.h"
#include "jit/reference/scaling.h"
#include "jit/reference/sequences.h"
#include "jit/support/math.h"
#include "reference/tasks.cuh"

namespace kiln::reference {
namespace {

static_assert(static_cast<int>(Function::identity) == static_cast<int>(PointwiseKind::identity));

// What one thread folds in one pass of a reduction.
constexpr i64 reduction_fan_in = 64;

// [..., head, position] as [..., position, head].
Array by_position(const Array& lse) { return lse.rank == 2 ? permute(lse, {1, 0}) : permute(lse, {0, 2, 1}); }

int most_repeats(const std::vector<int>& pages) {
  std::map<int, int> uses;
  int most = 1;
  for (const int page : pages) most = std::max(most, ++uses[page]);
  return most;
}

class Evaluation {
 public:
  Evaluation(Processor& processor, const GraphDef& graph, std::span<const std::int64_t> symbols,
             std::span<const Tensor> inputs, bool wide_weights)
      : processor_(processor),
        graph_(graph),
        symbols_(symbols),
        inputs_(inputs),
        wide_weights_(wide_weights),
        values_(graph.values.size()) {
    for (std::size_t i = 0; i < inputs.size(); ++i) values_[graph.tensors[i].value] = inputs[i];
    for (const Node& node : graph.nodes) {
      for (const ValueId id : node.outputs) {
        values_[id] = allocate(processor, bounded_format, extents_at(graph.values[id].shape, symbols));
      }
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
    if (graph_.values[id].producer < 0) return values_[id];
    const Node& source = graph_.nodes[graph_.values[id].producer];
    if (std::holds_alternative<DequantizeOp>(source.op))
      return as_scaled_factor(processor_, graph_, product, i, dtype, values_[id]);
    const bool is_quantized =
        std::holds_alternative<QuantizeOp>(source.op) && id == source.outputs[QuantizeOp::data];
    return is_quantized ? values_[id] : operand(product, i, dtype);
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
    std::vector<Array> operands(node.inputs.size());
    for (std::size_t i = 0; i < operands.size(); ++i) operands[i] = input(node, i);
    evaluate_call(processor_, op.function, operands, output(node));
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

  std::vector<Sequence> sequences_of(const Node& node) const {
    const AttentionSequences layout(graph_, node, symbols_);
    std::vector<Sequence> sequences = layout.in_use(processor_, inputs_);
    if (!layout.has(AttentionOp::page_table)) return sequences;
    const std::vector<std::vector<int>> pages = layout.pages(processor_, inputs_, sequences);
    for (Sequence& sequence : sequences) sequence.repeats = most_repeats(pages[sequence.batch]);
    return sequences;
  }

  void compute(const AttentionOp& op, const Node& node) const {
    const Tensor q = operand(node, AttentionOp::q, op.operand_dtype);
    const Tensor k = operand(node, AttentionOp::k, op.operand_dtype);
    const Tensor v = operand(node, AttentionOp::v, op.operand_dtype);
    const Array &o = output(node, AttentionOp::o), &lse = output(node, AttentionOp::lse);
    const Tensor probabilities = allocate(processor_, bounded_format, extents_of(lse));

    std::vector<QueryTile> tiles;
    i64 rows = 0;
    for (const Sequence& sequence : sequences_of(node)) {
      for (int row = 0; row < sequence.queries; row += tile_size) tiles.push_back({sequence, row});
      rows += sequence.queries;
    }
    if (q.rank == 3 && rows < q.shape[0]) {
      // Packed rows outside every sequence may hold anything: their error bound is a NaN.
      for (const Array& array : {o, lse})
        processor_.fill(array.data, poison_byte, array.count() * sizeof(Bounded));
      processor_.fill(probabilities.data, 0, probabilities.count() * sizeof(Bounded));
    }

    const Memory tile_memory = processor_.copy_of<QueryTile>(tiles);
    const Attention task{
        .q = with_batch(q, 4),
        .k = with_batch(k, 4),
        .v = with_batch(v, 4),
        .o = with_batch(o, 4),
        .lse = with_batch(lse, 3),
        .largest_probability = with_batch(probabilities, 3),
        .page_table = input(node, AttentionOp::page_table),
        .sinks = input(node, AttentionOp::sinks),
        .q_scale = input(node, AttentionOp::q_scale),
        .k_scale = input(node, AttentionOp::k_scale),
        .v_scale = input(node, AttentionOp::v_scale),
        .tiles = reinterpret_cast<const QueryTile*>(tile_memory.get()),
        .tile_count = std::ssize(tiles),
        .operands = format_of(op.operand_dtype),
        .weights =
            format_of(op.operand_dtype == DType::e4m3 && wide_weights_ ? DType::f16 : op.operand_dtype),
        .window_left = op.window_left,
        .window_right = op.window_right,
        .bottom_right = op.bottom_right,
        .lse_base2 = op.lse_base2,
        .scale = op.scale,
        .softcap = op.softcap};
    processor_.run(task, task.blocks());
    reduce(Reduction::amax, probabilities, output(node, AttentionOp::probability_amax));
  }

  void compute(const AttentionBackwardOp& op, const Node& node) const {
    std::vector<Tensor> inputs(node.inputs.size());
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (node.inputs[i] == no_value) continue;
      inputs[i] = i == AttentionBackwardOp::lse ? values_[node.inputs[i]]
                                                : operand(node, i, op.forward.operand_dtype);
    }
    const std::array outputs{output(node, 0), output(node, 1), output(node, 2), output(node, 3)};
    compute_gradients(processor_, op.forward, sequences_of(node), inputs, outputs);
  }

  void compute(const MergeOp& op, const Node& node) const {
    const Merge task{.base2 = op.lse_base2,
                     .part_o = {input(node, 0), input(node, 2)},
                     .o = output(node, 0),
                     .part_lse = {by_position(input(node, 1)), by_position(input(node, 3))},
                     .lse = by_position(output(node, 1))};
    processor_.run(task, task.count());
  }

  Processor& processor_;
  const GraphDef& graph_;
  std::span<const std::int64_t> symbols_;
  std::span<const Tensor> inputs_;
  bool wide_weights_;
  std::vector<Tensor> values_;
};

}  // namespace

Extents extents_at(std::span<const Expr> sizes, std::span<const std::int64_t> symbols) {
  Extents extents;
  for (const Expr& size : sizes) extents.push_back(size.evaluate(symbols));
  return extents;
}

std::vector<Tensor> evaluate(Processor& processor, const GraphDef& graph,
                             std::span<const std::int64_t> symbols, std::span<const Tensor> inputs,
                             bool wide_weights) {
  const Evaluation evaluation(processor, graph, symbols, inputs, wide_weights);
  std::vector<Tensor> outputs;
  for (const TensorDef& tensor : graph.tensors) {
    if (tensor.is_output) outputs.push_back(evaluation.result(tensor.value));
  }
  return outputs;
}

}  // namespace kiln::reference
