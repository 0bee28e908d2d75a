// Buffer assignment: gives values their places in memory, and keeps outputs from overwriting inputs too
// early.
#include "jit/fusion/buffers.h"

#include <algorithm>
#include <utility>

#include "jit/fusion/chain.h"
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

}  // namespace

BufferAssignment::BufferAssignment(const Problem& problem, Partition& result)
    : problem_(problem), result_(result), stages_(problem.nodes.size() + 1) {
  for (int tensor = 0; tensor < std::ssize(problem_.tensors); ++tensor) {
    const TensorDef& output = problem_.tensors[tensor];
    if (!output.is_output) continue;
    // A quantize op writes straight to an output, where later kernels read it too.
    const bool is_written_directly =
        quantized_dtype(problem_, output.value) && output.alias < 0 &&
        intermediates_.emplace(std::pair(output.value, output.dtype), operand_of(tensor)).second;
    if (!is_written_directly) demand({output.value, operand_of(tensor)});
  }
}

Operand BufferAssignment::operand_of(int index) const {
  const TensorDef& tensor = problem_.tensors[index];
  return {{index, 0}, tensor.dtype, problem_.shape_of(index), tensor.strides, tensor.align, tensor.constant};
}

void BufferAssignment::demand(const Placement& store) {
  stages_[last_anchor(problem_, store) + 1].push_back(store);
}

Operand BufferAssignment::locate(ValueId value, DType dtype) {
  if (problem_.values[value].input >= 0) return operand_of(problem_.values[value].input);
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
  return quantized_dtype(problem_, value).value_or(DType::f32);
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
