// Matches scales with recipes, and turns PyTorch's tensors into those of the graph.
#include "api/ops/recipes.h"

#include <algorithm>
#include <array>

#include "jit/graph/ops/scaling.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln::ops {
namespace {

using Extents = std::vector<std::int64_t>;

Extents shape_of(const TensorView& view) { return {view.shape.begin(), view.shape.begin() + view.rank}; }

// The scales of a matrix [rows, k], or of a stack of them.
struct Recipe {
  std::string_view name;
  std::int64_t rows, k;  // of a block; 0 is the whole axis
  ScaleLayout layout = ScaleLayout::linear;

  Extents shape(const TensorView& data) const { return scale_shape(shape_of(data), {rows, k}, layout); }
  bool spans_rows() const { return rows > 1 || layout == ScaleLayout::swizzled; }
  bool operator==(const Recipe&) const = default;
};

constexpr Recipe by_tensor{"tensor", 0, 0}, by_row{"row", 1, 0};
constexpr Recipe by_1x128{"1x128", 1, 128}, by_128x128{"128x128", 128, 128};
constexpr Recipe by_1x32{"1x32", 1, 32}, by_1x16{"1x16", 1, 16};
constexpr Recipe swizzled_1x32{"1x32_swizzled", 1, 32, ScaleLayout::swizzled};
constexpr Recipe swizzled_1x16{"1x16_swizzled", 1, 16, ScaleLayout::swizzled};
constexpr std::array all_recipes{by_tensor, by_row,  by_1x128,      by_128x128,
                                 by_1x32,   by_1x16, swizzled_1x32, swizzled_1x16};

// Of the rows and columns that torch._scaled_mm takes together, those that can tell two recipes apart.
constexpr std::pair<Recipe, Recipe> partners[] = {{by_row, by_row}, {by_128x128, by_1x128}};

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

// The scales in the recipe's own shape, if theirs is one of its spellings.
std::optional<TensorView> fit(const Recipe& recipe, TensorView view, const TensorView& data) {
  const Extents given = shape_of(view), shape = recipe.shape(data);
  if (recipe == by_tensor && std::ranges::count(given, 1) == view.rank) {
    view.rank = 0;
    return view;
  }
  if (given == shape) return view;

  // The others follow any axis of groups.
  const int stacked = data.rank - 2;
  const std::int64_t rows = data.shape[stacked];
  std::vector<Extents> spellings;
  if (recipe == by_tensor) spellings = {{}};
  if (recipe == by_row) spellings = {{rows}, {1, rows}};
  if (recipe.layout == ScaleLayout::swizzled)
    spellings = {{shape[stacked] * shape[stacked + 1] * shape.back()}};
  for (Extents& spelling : spellings) {
    spelling.insert(spelling.begin(), data.shape.begin(), data.shape.begin() + stacked);
    if (given == spelling) return reshaped(view, stacked, shape);
  }
  return std::nullopt;
}

// One of an operand's scales, before its recipe is known.
struct GivenScales {
  std::string operand;
  TensorView view, data;
  std::string_view named = {};

  // Never empty.
  std::vector<Scales> readings() const {
    const auto show = [&](const Recipe& recipe) { return "[" + join(recipe.shape(data)) + "]"; };
    if (!named.empty()) {
      const auto* recipe = std::ranges::find(all_recipes, named, &Recipe::name);
      if (recipe == all_recipes.end()) {
        fail(ErrorCode::invalid_argument, "{}_recipe: {} is not one of {}", operand, quote(named),
             join(all_recipes, ", ", [](const Recipe& each) { return each.name; }));
      }
      if (const auto fitted = fit(*recipe, view, data)) return {{*fitted, *recipe}};
      fail(ErrorCode::invalid_argument, "{}_scale: the shape is [{}], but for [{}] the recipe {} needs {}",
           operand, join(shape_of(view)), join(shape_of(data)), named, show(*recipe));
    }
    const Recipe& swizzled = view.dtype == DType::e4m3 ? swizzled_1x16 : swizzled_1x32;
    std::vector<Scales> found;
    for (const Recipe& recipe : {by_tensor, by_row, by_1x128, by_128x128, by_1x32, by_1x16, swizzled}) {
      if (const auto fitted = fit(recipe, view, data)) found.push_back({*fitted, recipe});
    }
    if (!found.empty()) return found;
    fail(ErrorCode::invalid_argument,
         "{}_scale: the shape is [{}], but for [{}] it must be one element, {}{} by row, {} for blocks of "
         "1x128, {} for 128x128, {} for 1x32, {} for 1x16, or {} swizzled",
         operand, join(shape_of(view)), join(shape_of(data)),
         data.rank > 2 ? show(by_tensor) + " by group, " : "", show(by_row), show(by_1x128), show(by_128x128),
         show(by_1x32), show(by_1x16), show(swizzled));
  }

  // Recipes that fit with one shape give each element the same scale, as when a block covers a whole axis.
  bool is_ambiguous(const std::vector<Scales>& found) const {
    return data.shape[data.rank - 2] > 0 &&
           found.front().recipe.shape(data) != found.back().recipe.shape(data);
  }

  // `other` is the first scale of the other operand.
  Scales read(const std::optional<GivenScales>& other) const {
    const std::vector<Scales> found = readings();
    if (!is_ambiguous(found)) return found.front();
    if (const auto theirs = other ? other->readings() : found; other && !other->is_ambiguous(theirs)) {
      for (const auto& [recipe, partner] : partners) {
        const auto ours = std::ranges::find(found, recipe, &Scales::recipe);
        if (ours != found.end() && std::ranges::count(theirs, partner, &Scales::recipe) > 0) return *ours;
      }
    }
    fail(ErrorCode::invalid_argument,
         "{0}_scale: for [{1}], the shape [{2}] fits the recipes {3} and {4}; name one, as in {0}_recipe={4}",
         operand, join(shape_of(data)), join(shape_of(view)), quote(found.front().recipe.name),
         quote(found.back().recipe.name));
  }
};

std::optional<GivenScales> first_scale(const ScaledTensors& tensors, bool of_weights) {
  if ((of_weights ? tensors.w_scales : tensors.x_scales).empty()) return std::nullopt;
  return of_weights ? GivenScales{"w", tensors.w_scales.front(), tensors.w, tensors.w_recipe}
                    : GivenScales{"x", tensors.x_scales.front(), tensors.x, tensors.x_recipe};
}

std::vector<Scales> read_scales(const ScaledTensors& tensors, bool of_weights) {
  std::vector<Scales> scales;
  std::optional<GivenScales> given = first_scale(tensors, of_weights);
  if (!given) return scales;
  for (const TensorView& view : of_weights ? tensors.w_scales : tensors.x_scales) {
    given->view = view;
    scales.push_back(given->read(first_scale(tensors, !of_weights)));
    given->named = {};
  }
  return scales;
}

bool splits_a_block(const ScaledTensors& tensors) {
  return tensors.gated && tensors.w.shape[tensors.w.rank - 2] / 2 % 128 != 0;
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
                    .x = add_factor(tensors, false, {}),
                    .projections = {},
                    .y = form_of(tensors.y),
                    .activation = tensors.activation};
    if (tensors.offsets) add(*tensors.offsets);
    for (Part part{0, tensors.gated ? 2 : 1}; part.index < part.count; ++part.index) {
      Projection& projection = op.projections.emplace_back(Projection{add_factor(tensors, true, part)});
      if (tensors.bias) projection.bias = add(part.of(*tensors.bias, tensors.bias->rank - 1));
    }
    add(tensors.y);
    return {std::move(op), std::move(views_)};
  }

 private:
  Form add(const TensorView& view) { return form_of(views_.emplace_back(view)); }

  // The graph's weights are [k, n].
  Factor add_factor(const ScaledTensors& tensors, bool is_weights, Part part) {
    const TensorView& whole = is_weights ? tensors.w : tensors.x;
    const int row_axis = whole.rank - 2;
    const TensorView data = part.of(whole, row_axis);
    Factor factor{add(is_weights ? transposed(data) : data)};
    for (auto [view, recipe] : read_scales(tensors, is_weights)) {
      if (view.rank == 0) {
        views_.push_back(view);
        factor.scales.push_back({by_element(view.dtype, Form::no_axis)});
        continue;
      }
      if (is_weights && recipe.spans_rows() && splits_a_block(tensors)) {
        fail(ErrorCode::invalid_argument,
             "w_scale: its scales go by 128 rows, so each half of gated weights needs a multiple of that, "
             "not {}",
             data.shape[row_axis]);
      }
      if (recipe.rows != 0) view = part.of(view, row_axis);
      Extents block(row_axis, 1);
      block.push_back(is_weights ? recipe.k : recipe.rows);
      block.push_back(is_weights ? recipe.rows : recipe.k);
      const bool is_linear = recipe.layout == ScaleLayout::linear;
      factor.scales.push_back({add(is_weights && is_linear ? transposed(view) : view), block, recipe.layout});
    }
    return factor;
  }

  std::vector<TensorView> views_;
};

}  // namespace

ScaledCall read_call(const ScaledTensors& tensors) { return CallReader().read(tensors); }

std::optional<std::string_view> straddling_recipe(const ScaledTensors& tensors) {
  if (!splits_a_block(tensors) || tensors.w_scales.empty()) return std::nullopt;
  const Recipe recipe = read_scales(tensors, true).front().recipe;
  return recipe.spans_rows() ? std::optional(recipe.name) : std::nullopt;
}

}  // namespace kiln::ops
