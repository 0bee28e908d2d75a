// Sees the tensors of a group as a batch of matrices.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jit/codegen/kernel_builder.h"
#include "jit/fusion/group.h"

namespace kiln {

struct Axis {
  // An axis that no tensor has: its extent is 1.
  static constexpr int missing = -max_rank - 1;

  int index = missing;  // from the end, as in Operand::stride
  Expr extent = 1;
};

struct Frame {
  std::vector<Axis> batch;  // outermost first, without those of fixed extent 1
  Axis row;
  Axis column;

  Frame transposed() const { return {batch, column, row}; }
  Expr matrices() const;
  Expr tiles(int tile_rows, int tile_columns) const {
    return matrices() * ceil_div(row.extent, tile_rows) * ceil_div(column.extent, tile_columns);
  }
};

// The axes of `shape` that can be longer than 1.
std::vector<Axis> long_axes(const Shape& shape);

// The expression for an element's index along an axis, at the Position `at`. The defaults are the names
// within the function of a Lookup.
std::string index_along(const Frame& frame, int axis, std::string_view row = "row",
                        std::string_view column = "column");

// Bit i says whether an operand has batch axis i, as tile/box.cuh takes it.
int batch_mask(const Operand& operand, const std::vector<Axis>& batch);

// Declares the frame's extents as the parameters `{prefix}rows`, `{prefix}columns` and `{prefix}batch0`, ...,
// and returns a function `extents` that gives them as a Position.
std::string render_extents(KernelBuilder& kernel, std::string_view prefix, const Frame& frame);

// Declares an operand's address and strides, and returns the expression for its View at the Position `at`.
// `rows` and `columns` are the expressions for the frame's extents. What it loads are real values, whatever
// the operand's dtype and scales.
std::string render_view(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                        const Frame& frame, std::string_view rows, std::string_view columns);

// The same for scales alone, indexed by the elements that they scale: a Lookup of tile/view.cuh.
std::string render_scales(KernelBuilder& kernel, const std::string& name, const Scales& scales,
                          const Frame& frame, std::string_view rows, std::string_view columns);

// The tensor map of an operand whose contiguous axis is the frame's column. A batch axis that the operand
// lacks gets extent 1.
TensorMapRecipe map_recipe(const Operand& operand, const Frame& frame, const Expr& box_rows, int box_columns);

}  // namespace kiln
