// The recipes that scales' shapes pick, and that each call's tensors fit its graph.
#include "api/ops/recipes.h"

#include "api/session/signature.h"
#include "jit/support/format.h"
#include "test/jit/graph/helpers.h"

namespace kiln::ops {
namespace {

using enum DType;
using Extents = std::vector<std::int64_t>;

constexpr std::uintptr_t base = 1 << 20;

TensorView tensor(DType dtype, const Extents& shape, const Extents& strides = {}) {
  return {reinterpret_cast<const void*>(base), dtype, shape, strides};
}

ScaledTensors layer() {
  return {tensor(e4m3, {200, 640}), tensor(e4m3, {512, 640}), tensor(bf16, {200, 512})};
}

// The blocks of the graph's dequantize ops.
std::string recipes(const ScaledTensors& tensors) {
  const ScaledCall call = read_call(tensors);
  const Graph graph = call.op.graph();
  const Signature signature(GraphAccess::def(graph));
  Signature::ViewArray storage;
  signature.solve(signature.arrange(call.views, storage));
  std::vector<std::string> blocks;
  for (const Node& node : GraphAccess::def(graph).nodes) {
    const auto* op = std::get_if<DequantizeOp>(&node.op);
    if (op != nullptr)
      blocks.push_back(join(op->block, "x") + (op->layout == ScaleLayout::linear ? "" : "s"));
  }
  return join(blocks, " ");
}

std::string recipes(const TensorView& x_scale, const TensorView& w_scale) {
  ScaledTensors tensors = layer();
  tensors.x_scales = {x_scale};
  tensors.w_scales = {w_scale};
  return recipes(tensors);
}

TEST_CASE("the shapes of the scales pick the recipe") {
  CHECK(recipes(tensor(f32, {}), tensor(f32, {1, 1})) == "0x0 0x0");
  CHECK(recipes(tensor(f32, {200, 1}), tensor(f32, {1, 512})) == "1x0 0x1");
  CHECK(recipes(tensor(f32, {200}, {3}), tensor(f32, {512, 1})) == "1x0 0x1");
  CHECK(recipes(tensor(f32, {200, 5}), tensor(f32, {4, 5})) == "1x128 128x128");
  CHECK(recipes(tensor(f32, {200, 5}, {1, 200}), tensor(f32, {512, 5}, {1, 512})) == "1x128 128x1");
  CHECK(recipes(tensor(f32, {2, 5}), tensor(e8m0, {512, 20})) == "128x128 32x1");
  CHECK(recipes(tensor(e8m0, {2, 5, 512}), tensor(e8m0, {4 * 5 * 512})) == "1x32s 32x1s");
  CHECK(recipes(tensor(e4m3, {200, 40}), tensor(e4m3, {4 * 10 * 512})) == "1x16 16x1s");
  CHECK_REFUSED(recipes(tensor(f32, {}), tensor(f32, {5, 4})),
                "w_scale: the shape is [5, 4], but for [512, 640] it must be one element, [512, 1] by row, "
                "[512, 5] for blocks of 1x128, [4, 5] for 128x128");
}

TEST_CASE("a shape that fits two recipes is settled by the other operand's, or by name") {
  ScaledTensors tensors{tensor(e4m3, {16, 4096}), tensor(e4m3, {32, 4096}), tensor(bf16, {16, 32})};
  tensors.w_scales = {tensor(f32, {1, 32})};
  const auto with_x_scale = [&](const Extents& shape) {
    tensors.x_scales = {tensor(f32, shape)};
    return recipes(tensors);
  };
  CHECK(with_x_scale({16, 1}) == "1x0 0x1");
  CHECK(with_x_scale({16, 32}) == "1x128 128x0");
  CHECK_REFUSED(with_x_scale({}), R"(fits the recipes "row" and "128x128"; name one, as in w_recipe=)");
  tensors.w_recipe = "128x128";
  CHECK(with_x_scale({}) == "0x0 128x0");
  CHECK(with_x_scale({16, 1}) == "1x0 128x0");
  tensors.w_recipe = "1x32";
  CHECK_REFUSED(with_x_scale({}), "but for [32, 4096] the recipe 1x32 needs [32, 128]");
  tensors.w_recipe = "rows";
  CHECK_REFUSED(with_x_scale({}), R"(w_recipe: "rows" is not one of tensor, row, 1x128)");
}

TEST_CASE("gated weights are halved, with their scales and bias") {
  ScaledTensors tensors{.x = tensor(bf16, {3, 7, 64}),
                        .w = tensor(e2m1, {3, 96, 64}),
                        .y = tensor(bf16, {3, 7, 48}),
                        .w_scales = {tensor(e4m3, {3, 96, 4}), tensor(f32, {3})},
                        .bias = tensor(bf16, {3, 96}),
                        .offsets = tensor(i32, {3}),
                        .gated = true};
  CHECK(recipes(tensors) == "1x16x1 1x0x0 1x16x1 1x0x0");
  CHECK(!straddling_recipe(tensors));
  Extents starts;
  for (const TensorView& view : read_call(tensors).views)
    starts.push_back(static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(view.data) - base));
  CHECK(starts == Extents{0, 0, 0, 0, 0, 0, 48 * 32, 48 * 4, 0, 48 * 2, 0});

  tensors.w_scales = {tensor(e4m3, {3, 512})};
  CHECK(straddling_recipe(tensors) == "1x16_swizzled");
  CHECK_REFUSED(recipes(tensors), "each half of gated weights needs a multiple of that, not 48");
}

}  // namespace
}  // namespace kiln::ops
