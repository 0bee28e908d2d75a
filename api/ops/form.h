// How the standard ops declare a tensor: what picks a kernel is fixed, and all other strides are symbols.
#pragma once

#include <compare>
#include <string_view>

#include "kiln/graph.h"
#include "kiln/plan.h"

namespace kiln::ops {

struct Form {
  static constexpr int no_axis = -1;
  static constexpr int full_align = 16;

  DType dtype;
  int unit_axis;  // the axis of stride 1
  int align = full_align;

  auto operator<=>(const Form&) const = default;
};

Form form_of(const TensorView& view);
// For a small tensor that is read an element at a time, so that one plan serves it at every address.
Form by_element(DType dtype, int unit_axis = 0);

Value declare_input(Graph& graph, std::string_view name, const Form& form, List<Size> shape,
                    bool constant = false);
void declare_output(Graph& graph, std::string_view name, Value value, const Form& form, List<Size> shape);

}  // namespace kiln::ops
