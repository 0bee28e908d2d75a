// Buffer assignment: gives values their places in memory, and keeps outputs from overwriting inputs too
// early.
#include "jit/fusion/buffers.h"

#include <algorithm>
#include <utility>

#include "jit/fusion/chain.h"
#include "jit/fusion/views.h"
#include "jit/graph/ops/scaling.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

// An input's scales may have a size of their own. This asks that the last of them cover the data.
void limit_scales(const Operand& data, std::vector<Limit>& limits) {
  const Scales& scales = data.scales.back();
  const Shape& shape = scales.operand.shape;
  const Shape wanted = scale_shape(data.shape, scales.block, scales.layout);
  for (int axis = -static_cast<int>(shape.size()); axis < 0; ++axis) {
    const Expr& extent = shape.end()[axis];
    const Expr& needed = wanted.end()[axis];
    if (extent == needed || extent == 1) continue;
    const Limit limit{fmt::format("the number of blocks for each scale along axis {} of the scales",
                                  std::ssize(shape) + axis),
                      ceil_div(needed + 1, extent + 1), 0, 1};
    if (std::count(limits.begin(), limits.end(), limit) == 0) limits.push_back(limit);
  }
}

// Whether a value, times any scales, is the right operand of a GEMM.
bool is_right_operand(const Problem& problem, ValueId value) {
  return std::any_of(problem.nodes.begin(), problem.nodes.end(), [&](const Node& node) {
    if (is_dequantize(node)) return node.inputs[0] == value && is_right_operand(problem, node.outputs[0]);
    return kind_of(node) == FusionKind::matmul && node.inputs[1] == value;
  });
}

// Whether the kernel that computes a value can write it with any strides.
bool can_store_as_view(const Problem& problem, ValueId value) {
  return producer_of(problem, value) != nullptr && !made_by<AttentionBackwardOp>(problem, value) &&
         !made_by<QuantizeOp>(problem, value);
}

// How BufferAssignment::locate will lay a value out. To ask it would be to have the value stored.
Operand layout_of(const Problem& problem, ValueId value, DType dtype) {
  const Node* node = producer_of(problem, value);
  const Shape& shape = problem.values[value].shape;
  if (node == nullptr) return operand_of(problem, problem.values[value].input);
  if (!is_strided_view(node->op)) return WorkspaceLayout().allocate(dtype, shape);
  const Operand source = layout_of(problem, node->inputs[0], dtype);
  const std::optional<Operand> folded = view_of(problem, *node, source);
  return folded ? *folded
                : reshaped(WorkspaceLayout().allocate(source.dtype, {element_count(shape)}), shape).value();
}

}  // namespace

BufferAssignment::BufferAssignment(const Problem& problem, Partition& result)
    : problem_(problem), result_(result), stages_(problem.nodes.size() + 1) {
  for (int tensor = 0; tensor < std::ssize(problem_.tensors); ++tensor) {
    const TensorDef& output = problem_.tensors[tensor];
    if (!output.is_output) continue;
    if (made_by<ScatterOp>(problem_, output.value)) {
      demand_scatter(problem_.values[output.value].producer, operand_of(problem_, tensor));
      continue;
    }
    // A quantize op writes straight to an output, where later kernels read it too.
    const bool is_written_directly =
        quantized_dtype(problem_, output.value) && output.alias < 0 &&
        intermediates_.emplace(std::pair(output.value, output.dtype), operand_of(problem_, tensor)).second;
    if (!is_written_directly) demand({output.value, operand_of(problem_, tensor)});
  }
}

// A view is stored by storing its input the other way round. An output that overwrites an input must keep
// each element in the thread that has read it.
void BufferAssignment::demand(const Placement& store) {
  const Node* node = producer_of(problem_, store.value);
  const int tensor = store.operand.location.tensor;
  if (node != nullptr && is_strided_view(node->op) &&
      (tensor == Location::workspace || problem_.tensors[tensor].alias < 0) &&
      can_store_as_view(problem_, under_views(problem_, store.value))) {
    if (const std::optional<Operand> source = source_of(problem_, *node, store.operand))
      return demand({node->inputs[0], *source});
  }
  stages_[last_anchor(problem_, store) + 1].push_back(store);
}

// In the scatter's own stage, the updates and the indices are ready, and no anchor's kernel takes the store.
// Scatters that wait for nothing share the first stage, and so a launch.
void BufferAssignment::demand_scatter(int node, const Operand& output) {
  const Node& scatter = problem_.nodes[node];
  const Placement store{scatter.inputs[2],
                        indexed_view_of(problem_, scatter, {output, locate(scatter.inputs[1], DType::i32)})};
  const bool waits = last_anchor(problem_, store) >= 0 || !is_given(problem_, scatter.inputs[1]);
  stages_[waits ? node + 1 : 0].push_back(store);
}

Operand BufferAssignment::copy_of(ValueId value, DType dtype, const Shape& shape) {
  const Operand row = result_.workspace.allocate(dtype, {element_count(shape)});
  demand({value, reshaped(row, problem_.values[value].shape).value()});
  return reshaped(row, shape).value();
}

// A reshape that cannot fold has its input stored anew, with no gaps.
Operand BufferAssignment::locate_view(ValueId value, DType dtype) {
  const Node& node = *producer_of(problem_, value);
  const Operand source = layout_of(problem_, node.inputs[0], dtype);
  // A quantize op chooses the layout of its results.
  const bool is_known = !std::holds_alternative<ReshapeOp>(node.op) ||
                        dtype != quantized_dtype(problem_, under_views(problem_, value));
  if (is_known && view_of(problem_, node, source))
    return view_of(problem_, node, locate(node.inputs[0], dtype)).value();
  const std::pair key(value, source.dtype);
  if (!intermediates_.contains(key))
    intermediates_.emplace(key, copy_of(node.inputs[0], source.dtype, problem_.values[value].shape));
  return intermediates_.at(key);
}

Operand BufferAssignment::locate(ValueId value, DType dtype) {
  if (const std::optional<Operand> given = given_operand(problem_, value)) return *given;
  if (is_strided_view(producer_of(problem_, value)->op)) return locate_view(value, dtype);
  auto found = intermediates_.find({value, dtype});
  if (found == intermediates_.end()) {
    const bool is_written_directly = dtype == quantized_dtype(problem_, value);
    const Shape& shape = problem_.values[value].shape;
    // Tensor cores take FP8 only where it is contiguous along K.
    const Operand operand = is_written_directly && is_right_operand(problem_, value)
                                ? result_.workspace.allocate_column_major(dtype, shape)
                                : result_.workspace.allocate(dtype, shape);
    found = intermediates_.emplace(std::pair(value, dtype), operand).first;
    if (!is_written_directly) demand({value, operand});
  }
  return found->second;
}

DType BufferAssignment::exact_dtype(ValueId value) const {
  const Node* node = producer_of(problem_, value);
  if (node != nullptr && is_view(*node) && problem_.values[value].is_integer) return DType::i32;
  return quantized_dtype(problem_, value).value_or(DType::f32);
}

Operand BufferAssignment::locate_load(ValueId value) {
  const Node* node = producer_of(problem_, value);
  if (node == nullptr || !is_indexed_view(node->op)) return locate_scaled(value, exact_dtype(value));
  const bool is_integer = problem_.values[value].is_integer;
  std::vector<Operand> inputs;
  for (const ValueId input : node->inputs) {
    const bool is_index = std::holds_alternative<GatherOp>(node->op) && !inputs.empty();
    inputs.push_back(locate(input, is_integer || is_index ? DType::i32 : exact_dtype(input)));
    // Exact integers travel as their bits, which the parts must agree on.
    if (is_integer && std::holds_alternative<ConcatOp>(node->op) && inputs.back().dtype == DType::boolean)
      inputs.back() = copy_of(input, DType::i32, inputs.back().shape);
  }
  return indexed_view_of(problem_, *node, inputs);
}

bool BufferAssignment::is_unrounded_intermediate(const Placement& store) const {
  const auto found = intermediates_.find({store.value, DType::f32});
  return found != intermediates_.end() && found->second.location == store.operand.location &&
         store.operand.location.tensor == Location::workspace && store.operand.dtype == DType::f32 &&
         found->second.strides == store.operand.strides;
}

Operand BufferAssignment::locate_scaled(ValueId value, DType dtype) {
  const int producer = problem_.values[value].producer;
  if (producer < 0) return locate(value, dtype);
  const Node& node = problem_.nodes[producer];
  // Quantised data keeps its dtype beside an operand of the other FP8, as an input does.
  if (!is_dequantize(node))
    return locate(value, value == node.outputs[0] ? quantized_dtype(problem_, value).value_or(dtype) : dtype);
  const auto& op = std::get<DequantizeOp>(node.op);
  Operand data = locate_scaled(node.inputs[0], exact_dtype(node.inputs[0]));
  data.scales.push_back({locate(node.inputs[1], exact_dtype(node.inputs[1])), op.block, op.layout});
  limit_scales(data, result_.limits);
  return data;
}

void BufferAssignment::take_demands(int node, std::vector<Placement>& stores) {
  for (Placement& store : std::exchange(stages_[node + 1], {})) stores.push_back(std::move(store));
}

namespace {

// Validation lets only pointwise ops read an input that is overwritten.
bool reads(const FusionGroup& fusion, int tensor) {
  return std::any_of(fusion.loads.begin(), fusion.loads.end(),
                     [&](const Placement& load) { return load.operand.location.tensor == tensor; });
}

}  // namespace

void protect_aliases(const Problem& problem, Partition& parts) {
  std::vector<FusionGroup>& groups = parts.groups;
  std::vector<FusionGroup> copies;
  for (auto fusion = groups.begin(); fusion != groups.end(); ++fusion) {
    const auto protect = [&](ValueId value, Operand& output) {
      if (output.location.tensor == Location::workspace) return;
      const int input = problem.tensors[output.location.tensor].alias;
      // The group itself reads each element in the thread that writes it, unless a whole row shares it.
      const bool is_shared = fusion->kind == FusionKind::row && output.shape != fusion->shape;
      if (input < 0 || std::none_of(is_shared ? fusion : fusion + 1, groups.end(),
                                    [&](const FusionGroup& later) { return reads(later, input); }))
        return;
      Operand staged = parts.workspace.allocate(output.dtype, output.shape);
      copies.push_back(copy_group(problem, value, staged, output));
      output = std::move(staged);
    };
    for (Placement& store : fusion->stores) protect(store.value, store.operand);
    for (FusedReduction& one : fusion->reductions) protect(one.value, one.destination);
  }
  groups.insert(groups.end(), copies.begin(), copies.end());
}

}  // namespace kiln
