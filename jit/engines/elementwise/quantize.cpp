// The engine of elementwise/quantize.cuh, which takes any block of any chain of pointwise ops.
#include "jit/engines/elementwise/quantize.h"
#include <algorithm>
#include <bit>
#include <limits>
#include <utility>
#include "jit/codegen/epilogue.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/elementwise/knobs.h"
#include "jit/engines/engine.h"
#include "jit/support/math.h"

namespace kiln {

Handover hand_over_quantizations(const Engine& engine, const FusionGroup& fusion,
                                 WorkspaceLayout& workspace) {
  Handover parts{fusion, {}};
  if (fusion.kind == FusionKind::quantize) return parts;
  std::vector<Quantization>& kept = parts.kept.quantizations;
  const auto is_refused = [&](const Quantization& one) {
    return engine.applies == nullptr || !engine.applies(parts.kept, one);
  };
  // Each new store may change the engine's mind about the others, so the search starts afresh.
  for (auto refused = kept.begin();
       (refused = std::find_if(kept.begin(), kept.end(), is_refused)) != kept.end();) {
    auto later = std::find_if(parts.later.begin(), parts.later.end(), [&](const FusionGroup& other) {
      return other.loads[0].value == refused->value;
    });
    if (later == parts.later.end()) {
      parts.kept.stores.push_back({refused->value, workspace.allocate(DType::f32, refused->data.shape)});
      later = parts.later.insert(later, {fusion.problem, FusionKind::quantize});
      later->shape = refused->data.shape;
      later->loads = {parts.kept.stores.back()};
    }
    later->quantizations.push_back(std::move(*refused));
    kept.erase(refused);
  }
  return parts;
}

namespace {

constexpr Capability quantize_capability{
    .kind = FusionKind::quantize,
    .architectures = every_architecture,
    .output_dtypes = scalar_dtypes,
};

constexpr Knob quantize_knobs[] = {
    knob(&QuantizeKnobs::width, "width", {1, 16}, changes_bits),
    knob(&QuantizeKnobs::rows, "depth", {1, 16}, changes_bits),
    knob(&QuantizeKnobs::across, "across", {1, 1024}, changes_bits),
    knob(&QuantizeKnobs::threads, "threads", {32, 1024}, changes_bits),
};

// A tile's values all wait in registers for their scales.
constexpr std::int64_t most_tile_elements = 16384;
constexpr std::int64_t least_tile_columns = 64;

// Columns run along the axis that is contiguous in what is read, which is wider than what is written. Rows
// run along the data's contiguous axis if that is another, and else along the blocks.
Frame quantize_frame(const FusionGroup& fusion) {
  Frame frame{long_axes(fusion.shape)};
  const auto take = [&](auto merit) {
    if (frame.batch.empty()) return Axis();
    const auto best = std::max_element(frame.batch.rbegin(), frame.batch.rend(),
                                       [&](const Axis& a, const Axis& b) { return merit(a) < merit(b); });
    Axis axis = *best;
    frame.batch.erase(std::next(best).base());
    return axis;
  };
  const auto data_merit = [&](const Axis& axis) {
    int merit = 0;
    for (const Quantization& one : fusion.quantizations)
      merit = std::max(merit, one.data.stride(axis.index) == 1   ? 2
                              : one.block_along(axis.index) != 1 ? 1
                                                                 : 0);
    return merit;
  };
  frame.column = take([&](const Axis& axis) {
    const auto streams = [&](const Placement& load) {
      return load.operand.shape == fusion.shape && load.operand.stride(axis.index) == 1;
    };
    return std::pair(std::count_if(fusion.loads.begin(), fusion.loads.end(), streams), data_merit(axis));
  });
  frame.row = take(data_merit);
  return frame;
}

struct Tile {
  std::int64_t rows;
  std::int64_t columns;

  // Whether it is cut into whole blocks.
  bool holds(const Quantization& one, const Frame& frame) const {
    const auto divides = [&](const Axis& axis, std::int64_t extent) {
      return one.block_along(axis.index) != 0 && extent % one.block_along(axis.index) == 0;
    };
    return divides(frame.row, rows) && divides(frame.column, columns) &&
           std::all_of(frame.batch.begin(), frame.batch.end(),
                       [&](const Axis& axis) { return divides(axis, 1); });
  }
};

// The smallest tile that holds the blocks that any tile can.
Tile least_tile(const FusionGroup& fusion, const Frame& frame) {
  Tile tile{1, 1};
  for (const Quantization& one : fusion.quantizations) {
    const auto grown = [&](std::int64_t extent, const Axis& axis) {
      return std::max<std::int64_t>(extent, std::bit_ceil<std::uint64_t>(one.block_along(axis.index)));
    };
    const Tile larger{grown(tile.rows, frame.row), grown(tile.columns, frame.column)};
    if (larger.holds(one, frame) &&
        larger.rows * std::max(larger.columns, least_tile_columns) <= most_tile_elements)
      tile = larger;
  }
  return tile;
}

// On an H100, these shapes came within 3% of the best of several for each common block.
Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& /*gpu*/, QuantizeKnobs& knobs) {
  const Frame frame = quantize_frame(fusion);
  const Tile least = least_tile(fusion, frame);
  const bool transposes =
      std::any_of(fusion.quantizations.begin(), fusion.quantizations.end(),
                  [&](const Quantization& one) { return is_transposed(one.data, frame); });
  const bool is_tall = least.rows >= 16 || transposes;
  const bool is_wide = least.columns > 2048;
  const auto at_most = [](std::int64_t wanted, const Axis& axis, int step) {
    const auto steps = ceil_div(axis.extent.as_constant().value_or(max_extent), step);
    return std::min<std::int64_t>(wanted, std::bit_ceil<std::uint64_t>(steps));
  };

  // Without vectors, a warp's accesses stay together only if each thread takes few columns.
  const bool is_narrow = frame.column.extent.as_constant().value_or(1) % 4 != 0 && least.columns <= 256;
  derive(knobs, knobs.width, is_narrow ? (is_tall ? 2 : 4) : is_wide ? 16 : 8);
  // Each further quantisation takes registers, which fewer rows give back.
  const bool has_many_rows = is_tall && (fusion.quantizations.size() == 1 || least.rows > 32 || transposes);
  const std::int64_t wanted_rows = has_many_rows ? 64 / std::clamp(knobs.width, 4, 8) : is_wide ? 1 : 4;
  derive(knobs, knobs.rows, at_most(std::min(wanted_rows, most_tile_elements / least.columns), frame.row, 1));
  const int width = knobs.width;
  const int down = ceil_div(least.rows, knobs.rows);
  const int wanted_across = frame.row.extent == 1 ? 256 : is_tall && !is_narrow ? 8 : 32;
  derive(knobs, knobs.across, std::max(at_most(wanted_across, frame.column, width), least.columns / width));
  derive(knobs, knobs.threads, std::max(down * knobs.across, is_tall ? 128 : 256));

  for (const int value : {knobs.width, knobs.rows, knobs.across, knobs.threads}) {
    if (!std::has_single_bit<unsigned>(value)) return "its knobs must be powers of two";
  }
  if (knobs.across > knobs.threads) return "across cannot be more than threads";
  if (width * knobs.rows * knobs.threads > most_tile_elements) return "the tile does not fit in registers";
  return std::nullopt;
}

// Maxima start from nothing. So do scales, since a block with no elements has no thread to store its own.
void clear_spread_blocks(const FusionGroup& spread, PlanBuilder& plan) {
  const Node least{ConstantOp{std::numeric_limits<float>::min()}, {}, {0}};
  for (const Quantization& one : spread.quantizations) {
    FusionGroup fill{spread.problem, FusionKind::pointwise};
    fill.shape = one.maxima->shape;
    fill.epilogue = {&least};
    fill.stores = {{0, *one.maxima}, {0, one.scales.operand}};
    Choice(PointwiseKnobs{}).emit(fill, plan);
  }
}

void emit(const FusionGroup& fusion, const QuantizeKnobs& knobs, PlanBuilder& plan) {
  const Frame frame = quantize_frame(fusion);
  const int threads = knobs.threads;
  const Tile tile{threads / knobs.across * knobs.rows, knobs.across * knobs.width};
  const Expr tiles = frame.tiles(tile.rows, tile.columns);
  const auto add_step = [&](const FusionGroup& part, bool is_amax_pass) {
    auto kernel = KernelBuilder::single_pass("elementwise/quantize.cuh", "Quantize", tiles, threads);
    kernel.shape.shared_bytes = 4 * threads * std::max(knobs.width, knobs.rows);
    kernel.constants({{"width", knobs.width}, {"height", knobs.rows}, {"across", knobs.across}});
    kernel.flag("is_amax_pass", is_amax_pass);
    render_epilogue(kernel, part, frame);
    plan.add_step(kernel);
  };

  FusionGroup all = fusion;
  FusionGroup spread = fusion;
  spread.stores.clear();
  spread.quantizations.clear();
  for (Quantization& one : all.quantizations) {
    if (tile.holds(one, frame)) continue;
    one.maxima = plan.workspace.allocate(DType::f32, one.scales.operand.shape);
    spread.quantizations.push_back(one);
  }
  if (!spread.quantizations.empty()) {
    clear_spread_blocks(spread, plan);
    add_step(spread, true);
  }
  add_step(all, false);
  plan.limit("the number of tiles", tiles);
}

}  // namespace

constinit const Engine engines::quantize = make_engine<QuantizeKnobs, emit, resolve_knobs>(
    {.name = "quantize", .capability = quantize_capability, .knobs = quantize_knobs});

}  // namespace kiln
