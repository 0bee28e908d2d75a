// Facts about where a tensor's elements lie.
#include "jit/graph/layout.h"

#include <algorithm>
#include <numeric>

namespace kiln {

int Layout::unit_axis() const {
  int axis = static_cast<int>(shape.size()) - 1;
  while (axis >= 0 && (strides[axis].as_constant() != 1 || shape[axis].as_constant() == 1)) --axis;
  return axis;
}

int Layout::axis_breaking(int align) const {
  const int unit = unit_axis();
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis == unit || shape[axis].as_constant() == 1) continue;
    if (strides[axis].as_constant().value_or(0) * dtype_bits(dtype) % (8 * align) != 0) return axis;
  }
  return -1;
}

int Layout::overlapping_axis() const {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return -1;
  // A symbolic extent is there to exceed 1.
  const auto extent = [&](int axis) { return shape[axis].as_constant().value_or(2); };
  const auto stride = [&](int axis) { return strides[axis].as_constant().value_or(-1); };
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (extent(axis) == 1 || stride(axis) < 0) continue;
    if (stride(axis) == 0) return axis;
    for (int other = 0; other < axis; ++other) {
      if (stride(other) <= 0) continue;
      // The fewest steps along each of two axes that reach the same element.
      const std::int64_t common = std::gcd(stride(axis), stride(other));
      if (stride(other) / common < extent(axis) && stride(axis) / common < extent(other)) return axis;
    }
  }
  // Three or more axes can collide where no two do. They must if they hold more elements than their span.
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (stride(axis) > 0) axes.push_back(axis);
  }
  std::sort(axes.begin(), axes.end(), [&](int a, int b) { return stride(a) < stride(b); });
  std::int64_t span = 1;
  std::int64_t count = 1;
  for (const int axis : axes) {
    span += (extent(axis) - 1) * stride(axis);
    count *= extent(axis);
    if (count > span) return axis;
  }
  return -1;
}

std::int64_t Layout::span_bytes(std::span<const std::int64_t> symbols) const {
  Expr span = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Expr steps = std::max<std::int64_t>(shape[axis].evaluate(symbols) - 1, 0);
    span = span + steps * strides[axis].evaluate(symbols);
  }
  return ceil_div(span * dtype_bits(dtype), 8).evaluate({});
}

}  // namespace kiln
