// The engine of elementwise/pointwise.cuh, which takes any chain of pointwise ops.
#include "jit/engines/elementwise/pointwise.h"
#include <algorithm>
#include <bit>
#include "jit/codegen/epilogue.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/engines/engine.h"
#include "jit/fusion/chain.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int block_threads = 256;

constexpr Capability pointwise_capability{
    .kind = FusionKind::pointwise,
    .architectures = every_architecture,
    .output_dtypes = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2, DType::e8m0, DType::i32,
                      DType::boolean},
};

constexpr Knob pointwise_knobs[] = {
    knob(&PointwiseKnobs::width, "width", {1, 8}, changes_bits),
    knob(&PointwiseKnobs::across, "across", {1, block_threads}, changes_bits),
};

// Columns run along the first output's contiguous axis.
Frame pointwise_frame(const FusionGroup& fusion) {
  Frame frame{long_axes(fusion.shape)};
  const auto contiguous = std::find_if(frame.batch.begin(), frame.batch.end(), [&](const Axis& axis) {
    return fusion.stores.front().operand.stride(axis.index) == 1;
  });
  if (contiguous != frame.batch.end()) std::rotate(contiguous, contiguous + 1, frame.batch.end());
  for (Axis* axis : {&frame.column, &frame.row}) {
    if (frame.batch.empty()) break;
    *axis = frame.batch.back();
    frame.batch.pop_back();
  }
  return frame;
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& /*gpu*/, PointwiseKnobs& knobs) {
  const Axis column = pointwise_frame(fusion).column;
  const auto columns = column.extent.as_constant();
  // One number serves a whole strip of these.
  const auto shared_loads =
      std::count_if(fusion.loads.begin(), fusion.loads.end(), [&](const Placement& load) {
        return load.operand.stride(column.index) == 0 && load.operand.is_strided();
      });
  const bool is_light =
      std::ssize(fusion.epilogue) + std::ssize(fusion.loads) - shared_loads + std::ssize(fusion.stores) <= 48;
  derive(knobs, knobs.width, columns && *columns % 8 == 0 && is_light ? 8 : 1);
  const auto strips =
      std::min<std::uint64_t>(ceil_div(columns.value_or(block_threads), knobs.width), block_threads);
  derive(knobs, knobs.across, static_cast<int>(std::bit_ceil(strips)));
  if (8 % knobs.width != 0 || block_threads % knobs.across != 0)
    return "width and across must be powers of two";
  return std::nullopt;
}

void emit(const FusionGroup& fusion, const PointwiseKnobs& knobs, PlanBuilder& plan) {
  const Frame frame = pointwise_frame(fusion);
  const int across = knobs.across;
  auto kernel =
      KernelBuilder::single_pass("elementwise/pointwise.cuh", "Pointwise",
                                 frame.tiles(block_threads / across, across * knobs.width), block_threads);
  kernel.constant("width", knobs.width);
  kernel.constant("across", across);
  render_epilogue(kernel, fusion, frame);
  plan.limit("the number of tiles", kernel.shape.grid[0]);
  plan.add_step(kernel);
}

}  // namespace

void add_copy_step(PlanBuilder& plan, const FusionGroup& fusion, const Operand& source,
                   const Operand& destination) {
  Choice(PointwiseKnobs{})
      .emit(copy_group(*fusion.problem, fusion.anchor->inputs[0], source, destination), plan);
}

Operand add_conversion_step(PlanBuilder& plan, const FusionGroup& fusion, const Operand& source,
                            DType dtype) {
  Operand converted = plan.workspace.allocate(dtype, source.shape);
  add_copy_step(plan, fusion, source, converted);
  return converted;
}

Operand add_clear_step(PlanBuilder& plan, DType dtype, const Shape& shape) {
  Operand zeros = plan.workspace.allocate(dtype, shape);
  const Expr words = element_count(WorkspaceLayout::with_padded_rows(dtype, shape));
  auto kernel = KernelBuilder::single_pass("elementwise/clear.cuh", "Clear",
                                           ceil_div(words, 4 * block_threads), block_threads);
  kernel.address("words", DType::i32, zeros.location);
  kernel.stride("count", words);
  plan.limit("the number of blocks that clear the workspace", kernel.shape.grid[0]);
  plan.add_step(kernel);
  return zeros;
}

constinit const Engine engines::pointwise = make_engine<PointwiseKnobs, emit, resolve_knobs>(
    {.name = "pointwise", .capability = pointwise_capability, .knobs = pointwise_knobs});

}  // namespace kiln
