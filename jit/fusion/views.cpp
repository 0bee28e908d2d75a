// Works out the strides, offsets and alignments of views.
#include "jit/fusion/views.h"

#include <algorithm>
#include <numeric>

namespace kiln {
namespace {

// For a step of so many elements along the contiguous axis.
void align_to(Operand& operand, const Expr& elements) {
  const std::int64_t bytes = elements.coefficient() % operand.align * operand.element_bytes();
  operand.align = static_cast<int>(std::gcd(operand.align, bytes));
}

Operand transposed(const Operand& source, const std::vector<int>& axes, bool is_reverse) {
  Operand result = source;
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    const auto [to, from] = is_reverse ? std::pair(axes[axis], axis) : std::pair(axis, axes[axis]);
    result.shape[to] = source.shape[from];
    result.strides[to] = source.strides[from];
  }
  return result;
}

Operand sliced(Operand operand, const SliceOp& op, const Shape& shape) {
  Expr& stride = operand.strides[op.axis];
  operand.shape = shape;
  const std::int64_t step = shape[op.axis] == 1 ? 0 : op.step;
  if (stride == 1) align_to(operand, std::gcd(op.start, step == 1 ? 0 : step));
  operand.location.byte_offset = operand.location.byte_offset + stride * (op.start * operand.element_bytes());
  stride = stride * step;
  return operand;
}

// Axes that lie together, as one.
struct Run {
  Expr extent, stride;
};

std::vector<Run> runs_of(const Operand& operand) {
  std::vector<Run> runs;
  for (std::size_t axis = operand.shape.size(); axis-- > 0;) {
    const Run run{operand.shape[axis], operand.strides[axis]};
    if (run.extent == 1) continue;
    if (!runs.empty() && run.stride.exact_quotient(runs.back().stride * runs.back().extent) == 1) {
      runs.back().extent = runs.back().extent * run.extent;
    } else {
      runs.push_back(run);
    }
  }
  return runs;
}

}  // namespace

Operand operand_of(const Problem& problem, int tensor) {
  const TensorDef& def = problem.tensors[tensor];
  return {{tensor, 0}, def.dtype, problem.shape_of(tensor), def.strides, def.align, def.constant};
}

std::optional<Operand> reshaped(const Operand& source, const Shape& shape) {
  Operand result = source;
  result.shape = shape;
  result.strides.assign(shape.size(), 0);
  if (element_count(shape) == 0) return result;
  std::vector<Run> runs = runs_of(source);
  auto run = runs.begin();
  bool is_contiguous = run != runs.end() && run->stride == 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (run->extent == 1) is_contiguous = (++run)->stride == 1;
    const std::optional<Expr> rest = run->extent.exact_quotient(shape[axis]);
    if (!rest) return std::nullopt;
    result.strides[axis] = run->stride;
    // The source's own strides are multiples of its alignment, whatever they look like.
    const bool is_new = std::none_of(source.strides.begin(), source.strides.end(), [&](const Expr& stride) {
      return stride != 1 && run->stride.exact_quotient(stride);
    });
    if (is_contiguous && run->stride != 1 && is_new) align_to(result, run->stride);
    *run = {*rest, run->stride * shape[axis]};
  }
  return result;
}

std::optional<Operand> view_of(const Problem& problem, const Node& view, const Operand& source) {
  const Shape& shape = problem.values[view.outputs[0]].shape;
  if (const auto* op = std::get_if<TransposeOp>(&view.op)) return transposed(source, op->axes, false);
  if (const auto* op = std::get_if<SliceOp>(&view.op)) return sliced(source, *op, shape);
  return reshaped(source, shape);
}

std::optional<Operand> source_of(const Problem& problem, const Node& view, const Operand& result) {
  if (const auto* op = std::get_if<TransposeOp>(&view.op)) return transposed(result, op->axes, true);
  if (std::holds_alternative<SliceOp>(view.op)) return std::nullopt;
  return reshaped(result, problem.values[view.inputs[0]].shape);
}

std::optional<Operand> given_operand(const Problem& problem, ValueId value) {
  const Node* node = producer_of(problem, value);
  if (node == nullptr) return operand_of(problem, problem.values[value].input);
  const std::optional<Operand> source =
      is_strided_view(node->op) ? given_operand(problem, node->inputs[0]) : std::nullopt;
  return source ? view_of(problem, *node, *source) : std::nullopt;
}

Operand indexed_view_of(const Problem& problem, const Node& view, const std::vector<Operand>& inputs) {
  Operand result = inputs[0];
  result.shape =
      problem.values[std::holds_alternative<ScatterOp>(view.op) ? view.inputs[2] : view.outputs[0]].shape;
  if (const auto* op = std::get_if<ConcatOp>(&view.op)) {
    Expr start = 0;
    for (std::size_t part = 1; part < inputs.size(); ++part) {
      start = start + inputs[part - 1].shape[op->axis];
      result.continuations.push_back({inputs[part], op->axis - static_cast<int>(result.shape.size()), start});
    }
    return result;
  }
  const int axis = indexed_axis(view.op).value();
  Indices indices{inputs[1], inputs[0].shape[axis], inputs[0].strides[axis]};
  if (indices.stride == 1) align_to(result, 1);
  result.strides.insert(result.strides.erase(result.strides.begin() + axis), indices.operand.shape.size(), 0);
  // Broadcasting gives the indices the axes before theirs.
  indices.operand.strides.resize(result.shape.size() - axis, 0);
  indices.operand.shape.resize(result.shape.size() - axis, 1);
  result.indices.push_back(std::move(indices));
  return result;
}

std::optional<Operand> joined_weights(const Problem& problem, ValueId value, DType dtype) {
  // Each part has a tensor map, and no tile may span two.
  constexpr std::size_t most_parts = 4;
  constexpr std::int64_t least_tile = 64;
  const Node* node = producer_of(problem, value);
  const auto* op = node != nullptr ? std::get_if<ConcatOp>(&node->op) : nullptr;
  if (op == nullptr || op->axis != 1 || node->inputs.size() > most_parts || dtype_bits(dtype) != 16)
    return std::nullopt;
  std::vector<Operand> parts;
  for (const ValueId input : node->inputs) {
    const std::optional<Operand> part = given_operand(problem, input);
    if (!part || part->shape.size() != 2 || part->dtype != dtype || part->align < 16 || part->strides[0] != 1)
      return std::nullopt;
    const std::int64_t columns = part->shape[1].as_constant().value_or(0);
    if (columns == 0 || columns % least_tile != 0) return std::nullopt;
    parts.push_back(*part);
    parts[0].constant = parts[0].constant && part->constant;
  }
  return indexed_view_of(problem, *node, parts);
}

}  // namespace kiln
