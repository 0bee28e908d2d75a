// How the standard ops declare a tensor.
#include "api/ops/form.h"

#include <bit>

#include "jit/graph/layout.h"
#include "jit/support/format.h"

namespace kiln::ops {
namespace {

static_assert(Form::full_align == useful_align);

std::vector<Size> strides_of(std::string_view name, const Form& form, List<Size> shape) {
  std::vector<Size> strides;
  strides.reserve(shape.size());
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    strides.push_back(axis == form.unit_axis ? Size(1) : Size(fmt::format("{}_stride{}", name, axis)));
  }
  return strides;
}

}  // namespace

Form form_of(const TensorView& view) {
  const int last = view.rank - 1;
  int unit = last;
  while (unit >= 0 && (view.stride[unit] != 1 || view.shape[unit] <= 1)) --unit;
  if (unit == Form::no_axis && last >= 0 && view.shape[last] <= 1) unit = last;

  const int bits = dtype_bits(view.dtype);
  std::uintptr_t offsets = reinterpret_cast<std::uintptr_t>(view.data) | Form::full_align;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (axis != unit && view.shape[axis] > 1)
      offsets |= static_cast<std::uintptr_t>(view.stride[axis]) * bits / 8;
  }
  return {view.dtype, unit, 1 << std::countr_zero(offsets)};
}

Form by_element(DType dtype, int unit_axis) { return {dtype, unit_axis, least_align(dtype)}; }

Value declare_input(Graph& graph, std::string_view name, const Form& form, List<Size> shape, bool constant) {
  return graph.input(name, form.dtype, shape, strides_of(name, form, shape), {form.align, constant});
}

void declare_output(Graph& graph, std::string_view name, Value value, const Form& form, List<Size> shape) {
  graph.output(name, value, form.dtype, {strides_of(name, form, shape), form.align});
}

}  // namespace kiln::ops
