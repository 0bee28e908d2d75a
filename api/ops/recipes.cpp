// Matches scales with recipes, and turns PyTorch's tensors into those of the graph.
#include "api/ops/recipes.h"

#include <algorithm>

#include "jit/graph/ops/scaling.h"
#include "jit/support/fail.h"

namespace kiln::ops {
namespace {

using Extents = std::vector<std::int64_t>;

Extents shape_of(const TensorView& view) { return {view.shape.begin(), view.shape.begin() + view.rank}; }

// The scales of a matrix [lines, k], or of a stack of them.
struct Recipe {
  std::int64_t lines, depth;  // of a block; 0 is the whole axis
  ScaleLayout layout = ScaleLayout::linear;

  Extents shape(const TensorView& data) const { return scale_shape(shape_of(data), {lines, depth}, layout); }
};

struct Scales {
  TensorView view;  // a scalar, or with its recipe's shape
  Recipe recipe;
};

// The axes from `first` on hold one line of numbers, and become those of `shape`.
TensorView reshaped(TensorView view, int first, const Extents& shape) {
  std::int64_t stride = view.stride[view.rank - 1];
  view.rank = static_cast<int>(shape.size());
  for (int axis = view.rank - 1; axis >= first; --axis) {
    view.shape[axis] = shape[axis];
    view.stride[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

Scales read_scales(const std::string& name, TensorView view, const TensorView& data) {
  const Extents given = shape_of(view);
  if (std::count(given.begin(), given.end(), 1) == view.rank) {
    view.rank = 0;
    return {view, {0, 0}};
  }
  const Recipe swizzled{1, view.dtype == DType::e4m3 ? 16 : 32, ScaleLayout::swizzled};
  const Recipe recipes[] = {{0, 0}, {1, 0}, {1, 128}, {128, 128}, {1, 32}, {1, 16}, swizzled};
  for (const Recipe& recipe : recipes) {
    if (given == recipe.shape(data)) return {view, recipe};
  }

  // Each of these follows any axis of groups.
  const int stacked = data.rank - 2;
  const std::int64_t lines = data.shape[stacked];
  const Extents tiles = swizzled.shape(data);
  const std::pair<Extents, Recipe> other_spellings[] = {
      {{}, {0, 0}},
      {{lines}, {1, 0}},
      {{1, lines}, {1, 0}},
      {{tiles[stacked] * tiles[stacked + 1] * tiles.back()}, swizzled}};
  for (auto [shape, recipe] : other_spellings) {
    shape.insert(shape.begin(), data.shape.begin(), data.shape.begin() + stacked);
    if (given == shape) return {reshaped(view, stacked, recipe.shape(data)), recipe};
  }

  const auto show = [&](const Recipe& recipe) { return "[" + join(recipe.shape(data)) + "]"; };
  fail(ErrorCode::invalid_argument,
       "{}: the shape is [{}], but for [{}] it must be one element, {}{} by row, {} for blocks of 1x128, "
       "{} for 128x128, {} for 1x32, {} for 1x16, or {} swizzled",
       name, join(given), join(shape_of(data)), stacked > 0 ? show({0, 0}) + " by group, " : "", show({1, 0}),
       show({1, 128}), show({128, 128}), show({1, 32}), show({1, 16}), show(swizzled));
}

TensorView transposed(TensorView view) {
  std::swap(view.shape[view.rank - 2], view.shape[view.rank - 1]);
  std::swap(view.stride[view.rank - 2], view.stride[view.rank - 1]);
  return view;
}

// One of the parts of equal length that an axis is cut into.
struct Part {
  int index = 0;
  int count = 1;

  TensorView of(TensorView view, int axis) const {
    view.shape[axis] /= count;
    const std::int64_t bytes = index * view.shape[axis] * view.stride[axis] * dtype_bits(view.dtype) / 8;
    view.data = reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(view.data) + bytes);
    return view;
  }
};

class CallReader {
 public:
  ScaledCall read(const ScaledTensors& tensors) && {
    const TensorView& w = tensors.w;
    ScaledLinear op{.n = tensors.y.shape[tensors.y.rank - 1],
                    .k = w.shape[w.rank - 1],
                    .groups = tensors.offsets ? w.shape[0] : 0,
                    .masked = tensors.x.rank == 3,
                    .x = add_factor("x", tensors.x, tensors.x_scales, {}),
                    .projections = {},
                    .y = form_of(tensors.y),
                    .activation = tensors.activation};
    if (tensors.offsets) add(*tensors.offsets);
    for (Part part{0, tensors.gated ? 2 : 1}; part.index < part.count; ++part.index) {
      Projection& projection =
          op.projections.emplace_back(Projection{add_factor("w", w, tensors.w_scales, part)});
      if (tensors.bias) projection.bias = add(part.of(*tensors.bias, tensors.bias->rank - 1));
    }
    add(tensors.y);
    return {std::move(op), std::move(views_)};
  }

 private:
  Form add(const TensorView& view) { return form_of(views_.emplace_back(view)); }

  // The graph's weights are [k, n].
  Factor add_factor(const std::string& name, const TensorView& whole,
                    const std::vector<TensorView>& all_scales, Part part) {
    const bool is_weights = name == "w";
    const int line_axis = whole.rank - 2;
    const TensorView data = part.of(whole, line_axis);
    Factor factor{add(is_weights ? transposed(data) : data)};
    for (const TensorView& given : all_scales) {
      auto [view, recipe] = read_scales(name + "_scale", given, whole);
      if (view.rank == 0) {
        views_.push_back(view);
        factor.scales.push_back({by_element(view.dtype, Form::no_axis)});
        continue;
      }
      const bool is_linear = recipe.layout == ScaleLayout::linear;
      if (part.count > 1 && (recipe.lines > 1 || !is_linear) && data.shape[line_axis] % 128 != 0) {
        fail(ErrorCode::invalid_argument,
             "w_scale: its scales go by 128 rows, so each half of gated weights needs a multiple of that, "
             "not {}",
             data.shape[line_axis]);
      }
      if (recipe.lines != 0) view = part.of(view, line_axis);
      Extents block(line_axis, 1);
      block.push_back(is_weights ? recipe.depth : recipe.lines);
      block.push_back(is_weights ? recipe.lines : recipe.depth);
      factor.scales.push_back({add(is_weights && is_linear ? transposed(view) : view), block, recipe.layout});
    }
    return factor;
  }

  std::vector<TensorView> views_;
};

}  // namespace

ScaledCall read_call(const ScaledTensors& tensors) { return CallReader().read(tensors); }

}  // namespace kiln::ops
