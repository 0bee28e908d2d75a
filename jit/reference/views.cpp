// Evaluates views, by copying.
#include "jit/reference/views.h"

#include <cmath>

#include "jit/reference/device/tasks.cuh"

namespace kiln::reference {

Tensor evaluate_view(const Instance& instance, const Node& view, const std::vector<Tensor>& inputs) {
  Processor& processor = instance.processor;
  const Tensor& x = inputs[0];
  Tensor result = allocate(processor, is_strided_view(view.op) ? x.format : bounded_format,
                           instance.shape(view.outputs[0]));
  if (result.count() == 0) return result;
  if (const auto* concat = std::get_if<ConcatOp>(&view.op)) {
    for (i64 start = 0; const Tensor& part : inputs) {
      processor.run(Copy{part, slice(result, concat->axis, start, part.shape[concat->axis])}, part.count());
      start += part.shape[concat->axis];
    }
  } else if (const std::optional<int> axis = indexed_axis(view.op)) {
    i64 inner = 1;
    for (int later = *axis + 1; later < x.rank; ++later) inner *= x.shape[later];
    const i64 extent = x.shape[*axis];
    if (std::holds_alternative<GatherOp>(view.op)) {
      const double missing = instance.graph.values[view.outputs[0]].is_integer ? -1 : NAN;
      processor.run(Gather{extent, inner, missing, x, inputs[1], result}, result.count());
    } else {
      const Tensor writers = allocate(processor, bounded_format, {extent});
      processor.run(FindWriters{inputs[1], writers}, extent);
      processor.run(Scatter{inputs[1].count(), inner, x, writers, inputs[2], result}, result.count());
    }
  } else {
    Array source = x;
    if (const auto* op = std::get_if<TransposeOp>(&view.op)) source = permute(x, op->axes);
    if (const auto* op = std::get_if<SliceOp>(&view.op))
      source = slice(x, op->axis, op->start, result.shape[op->axis], op->step);
    processor.run(Copy{source, result}, result.count());
  }
  return result;
}

}  // namespace kiln::reference
