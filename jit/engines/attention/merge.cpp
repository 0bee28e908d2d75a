// The engine of attention/merge.cuh, which also ends attention whose keys were split.
#include <algorithm>
#include <bit>
#include <numbers>
#include <utility>

#include "jit/codegen/frame.h"
#include "jit/engines/attention/knobs.h"
#include "jit/engines/attention/merge.h"
#include "jit/engines/engine.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int merge_threads = 128;

constexpr Capability merge_capability{
    .kind = FusionKind::merge,
    .architectures = every_architecture,
    .input_dtypes = scalar_dtypes,
    .output_dtypes = scalar_dtypes,
};

// An LSE is [..., heads, tokens]; this sees it with the axes of its output, [..., tokens, heads, 1].
Operand like_output(Operand lse) {
  std::swap(lse.shape.end()[-1], lse.shape.end()[-2]);
  std::swap(lse.strides.end()[-1], lse.strides.end()[-2]);
  lse.shape.emplace_back(1);
  lse.strides.emplace_back(0);
  return lse;
}

void emit(const FusionGroup& fusion, const MergeKnobs& /*knobs*/, PlanBuilder& plan) {
  const bool base_2 = std::get<MergeOp>(fusion.anchor->op).lse_base2;
  const auto& in = fusion.operands;
  add_merge_step(plan, {in[0]->shape,
                        {{*in[0], *in[1]}, {*in[2], *in[3]}},
                        base_2,
                        fusion.destination(0),
                        fusion.destination(1),
                        base_2});
}

}  // namespace

Shape lse_shape(const Shape& o) {
  Shape shape(o.begin(), o.end() - 1);
  std::swap(shape.end()[-1], shape.end()[-2]);
  return shape;
}

void add_merge_step(PlanBuilder& plan, const MergeStep& merge) {
  Frame frame{long_axes(merge.shape), {-2, merge.shape.end()[-2]}, {-1, merge.shape.back()}};
  std::erase_if(frame.batch, [](const Axis& axis) { return axis.index >= -2; });
  const auto strips =
      static_cast<std::uint64_t>(ceil_div(frame.column.extent.as_constant().value_or(merge_threads), 4));
  const int across = static_cast<int>(std::min<std::uint64_t>(std::bit_ceil(strips), merge_threads));

  auto kernel = KernelBuilder::single_pass("attention/merge.cuh", "Merge",
                                           frame.tiles(merge_threads / across, 4 * across), merge_threads);
  kernel.constant("across", across);
  kernel.constant("batch_axes", static_cast<int>(frame.batch.size()));
  kernel.member(render_extents(kernel, "", frame));
  kernel.scalar("to_base_2", merge.splits_in_base_2 ? 1 : std::numbers::log2e_v<float>);
  kernel.scalar("from_base_2", merge.lse_in_base_2 ? 1 : std::numbers::ln2_v<float>);
  kernel.scalar("lse_unit", merge.lse_in_base_2 == merge.splits_in_base_2 ? 1 : std::numbers::log2e_v<float>);
  const auto view = [&](const std::string& name, const Operand& operand) {
    return render_view(kernel, name, operand, frame, "params.rows", "params.columns");
  };

  std::string visits;
  for (std::size_t i = 0; i < merge.splits.size(); ++i) {
    const auto& [o, lse] = merge.splits[i];
    const std::string o_view = view(fmt::format("o{}", i), o);
    const std::string lse_view = view(fmt::format("lse{}", i), like_output(lse));
    if (o.shape.size() == merge.shape.size()) {
      visits += fmt::format("  visit({},\n        {});\n", o_view, lse_view);
    } else {
      const std::string count = kernel.size(fmt::format("splits{}", i), o.shape[0]);
      const std::string o_stride = kernel.stride(fmt::format("o{}_split_stride", i), o.strides[0]);
      const std::string lse_stride = kernel.stride(fmt::format("lse{}_split_stride", i), lse.strides[0]);
      visits += fmt::format(
          "#pragma unroll 8\n  for (int split = 0; split < {}; ++split) {{\n    visit({}.moved(split * "
          "{}),\n    "
          "      {}.moved(split * {}));\n  }}\n",
          count, o_view, o_stride, lse_view, lse_stride);
    }
  }
  kernel.type("At", "Position<batch_axes>");
  kernel.member(
      fmt::format("template <class Visit>\nstatic void each_split(const Params& params, const At& at, Visit "
                  "visit) {{\n{}}}",
                  visits));

  const auto declare_result = [&](const std::string& name, const Operand& operand) {
    kernel.member(fmt::format("static auto {}(const Params& params, const At& at) {{\n  return {};\n}}", name,
                              view(name, operand)));
  };
  kernel.flag("has_o", merge.o != nullptr);
  kernel.flag("has_lse", merge.lse != nullptr);
  if (merge.o != nullptr) declare_result("o", *merge.o);
  if (merge.lse != nullptr) declare_result("lse", like_output(*merge.lse));
  plan.limit("the number of rows to merge", kernel.shape.grid[0]);
  plan.add_step(kernel);
}

constinit const Engine engines::merge =
    make_engine<MergeKnobs, emit>({.name = "merge", .capability = merge_capability});

}  // namespace kiln
