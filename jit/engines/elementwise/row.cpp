// The engine of elementwise/row.cuh, which takes any chain of pointwise ops and reductions over the last
// axis.
#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "jit/codegen/epilogue.h"
#include "jit/codegen/occupancy.h"
#include "jit/codegen/reduce_step.h"
#include "jit/engines/elementwise/row_layout.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr Capability row_capability{
    .kind = FusionKind::row,
    .architectures = every_architecture,
    .output_dtypes = scalar_dtypes,
};

constexpr Knob row_knobs[] = {
    knob(&RowKnobs::width, "width", {1, 8}, changes_bits),
    knob(&RowKnobs::strips, "strips", {1, 64}, changes_bits),
    knob(&RowKnobs::across, "across", {1, 1024}, changes_bits),
    knob(&RowKnobs::cluster, "cluster", {1, 8}, changes_bits),
    knob(&RowKnobs::threads, "threads", {32, 1024, 32}, keeps_bits),
    knob(&RowKnobs::prefetch, "prefetch", {0, 128}, keeps_bits),
};

// A row whose length is a symbol is read as if it had this many elements, again and again.
constexpr std::int64_t assumed_columns = 2048;

Frame row_frame(const FusionGroup& fusion) {
  Frame frame{long_axes(fusion.shape), {}, {-1, fusion.shape.back()}};
  if (frame.column.extent != 1) frame.batch.pop_back();
  if (frame.batch.empty()) return frame;
  frame.row = frame.batch.back();
  frame.batch.pop_back();
  return frame;
}

int strip_width(const FusionGroup& fusion) {
  return static_cast<int>(std::gcd(fusion.shape.back().as_constant().value_or(1), 8));
}

// Its one scale for a row is one more reduction.
bool scales_whole_rows(const Quantization& one) {
  const std::int64_t block = one.block_along(-1);
  return block == 0 || block >= one.data.shape.back().as_constant().value_or(max_extent);
}

// Blocks lie within a row, and either cover it or belong to some neighbouring lanes.
bool applies(const FusionGroup& fusion, const Quantization& one) {
  if (one.data.shape != fusion.shape || is_transposed(one.data, row_frame(fusion))) return false;
  for (int axis = -static_cast<int>(fusion.shape.size()); axis < -1; ++axis) {
    if (one.block_along(axis) != 1) return false;
  }
  const auto block = static_cast<std::uint64_t>(one.block_along(-1));
  const std::uint64_t width = strip_width(fusion);
  return scales_whole_rows(one) || (std::has_single_bit(block) && block >= width && block <= 32 * width);
}

// The reductions of a row, each in the first pass in which its operand is known.
struct Passes {
  explicit Passes(const FusionGroup& fusion) {
    std::map<ValueId, int> known_in;
    int result = static_cast<int>(fusion.stores.size() + fusion.reductions.size());
    int operand = result + static_cast<int>(fusion.quantizations.size());
    for (const Node* node : fusion.epilogue) {
      int pass = 0;
      for (const ValueId input : node->inputs) pass = std::max(pass, known_in[input]);
      if (const auto* op = std::get_if<ReduceOp>(&node->op)) add(op->kind, pass++, operand++);
      known_in[node->outputs[0]] = pass;
    }
    results = operand;
    for (const Quantization& one : fusion.quantizations) {
      amax_of_quantized.push_back(scales_whole_rows(one) ? reductions : -1);
      if (scales_whole_rows(one)) add(Reduction::amax, known_in[one.value], result);
      ++result;
    }
  }

  void add(Reduction kind, int pass, int result) {
    visits += fmt::format("  visit(RowReduction<{}, {}, {}, {}>{{}});\n", reduction_type(kind), reductions++,
                          pass, result);
    count = std::max(count, pass + 1);
  }

  int count = 0, reductions = 0, results = 0;
  std::string visits;
  std::vector<int> amax_of_quantized;
};

RowWork work_of(const FusionGroup& fusion, const GpuProfile& gpu) {
  const std::optional<std::int64_t> columns = fusion.shape.back().as_constant();
  int lanes_of_block = 1;
  for (const Quantization& one : fusion.quantizations) {
    if (!scales_whole_rows(one))
      lanes_of_block = std::max(lanes_of_block, static_cast<int>(one.block_along(-1)) / strip_width(fusion));
  }
  const auto varies = [](const Placement& load) { return load.operand.stride(-1) != 0; };
  const auto is_wide = [&](const Placement& load) {
    return varies(load) && load.operand.element_bytes() == 4;
  };
  return {.columns = columns.value_or(assumed_columns),
          .least_across = lanes_of_block,
          .passes = Passes(fusion).count,
          .inputs = static_cast<int>(std::count_if(fusion.loads.begin(), fusion.loads.end(), varies)),
          .column_sums = static_cast<int>(fusion.reductions.size()),
          .is_heavy = fusion.epilogue.size() > 48 || fusion.loads.size() > 8,
          .has_wide_inputs = std::any_of(fusion.loads.begin(), fusion.loads.end(), is_wide),
          .can_cluster = gpu.has(Feature::clusters) && columns};
}

bool is_resident(const FusionGroup& fusion, const RowKnobs& knobs) {
  return fusion.shape.back().as_constant().value_or(max_extent) <=
         knobs.width * knobs.strips * knobs.across * knobs.cluster;
}

// As a norm's weight is.
bool is_row_invariant(const Operand& input) {
  for (int axis = -static_cast<int>(input.shape.size()); axis < -1; ++axis) {
    if (input.stride(axis) != 0) return false;
  }
  return input.is_strided();
}

bool is_prefetched(const Operand& input) {
  return input.is_strided() && input.stride(-1) == 1 && !is_row_invariant(input);
}

int shared_bytes(const FusionGroup& fusion, const RowKnobs& knobs) {
  const int partials = std::max(Passes(fusion).reductions * knobs.cluster * knobs.threads / 32, 1);
  const bool adds_rows = !fusion.reductions.empty() && knobs.threads > knobs.across;
  const int column_sums = adds_rows ? knobs.threads * knobs.strips * knobs.width : 1;
  return static_cast<int>(round_up(16 + 8 * partials, 16) + round_up(4 * column_sums, 16));
}

int prefetch_tiles(const FusionGroup& fusion, const GpuProfile& gpu, const RowKnobs& knobs) {
  int column_bytes = 0;
  for (const auto& [value, input] : fusion.loads)
    column_bytes += is_prefetched(input) ? input.element_bytes() : 0;
  if (column_bytes == 0 || !is_resident(fusion, knobs)) return 0;
  const std::int64_t tile_bytes =
      fusion.shape.back().as_constant().value_or(0) * column_bytes * (knobs.threads / knobs.across);
  return static_cast<int>(
      ceil_div(std::int64_t{knobs.prefetch} * 1024 * gpu.sm_count, std::max<std::int64_t>(tile_bytes, 1)));
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, RowKnobs& knobs) {
  const RowWork work = work_of(fusion, gpu);
  derive(knobs, knobs.width, strip_width(fusion));
  derive_layout(work, knobs);

  if (strip_width(fusion) % knobs.width != 0) return "width must divide 8 and the length of a row";
  if (!std::has_single_bit<unsigned>(knobs.cluster)) return "cluster must be a power of two";
  if (std::max(knobs.across, 32) % std::min(knobs.across, 32) != 0 || knobs.threads % knobs.across != 0)
    return "across must divide a warp, or be whole warps that divide the block";
  if (knobs.cluster > 1 && (!work.can_cluster || knobs.across <= 32 || knobs.across != knobs.threads))
    return "these rows cannot be shared by a cluster";
  if (!fusion.quantizations.empty() &&
      (knobs.width != strip_width(fusion) || knobs.across < work.least_across))
    return "a block of scales must belong to neighbouring lanes";
  if (work.column_sums > 0 && !is_resident(fusion, knobs))
    return "sums of columns need the whole row in registers";
  if (knobs.width * knobs.strips > 2 * most_row_elements) return "a thread cannot hold so many elements";
  return shared_memory_misfit(shared_bytes(fusion, knobs), gpu);
}

void emit(const FusionGroup& fusion, const RowKnobs& knobs, PlanBuilder& plan) {
  const Frame frame = row_frame(fusion);
  const Passes passes(fusion);
  const RowWork work = work_of(fusion, plan.gpu);
  const int resident_blocks = resident_row_blocks(work, knobs);
  const int block_rows = knobs.threads / knobs.across;
  const Expr rows = frame.matrices() * frame.row.extent;
  const Expr tiles = ceil_div(rows, block_rows) * min(frame.column.extent, 1);
  const Expr blocks = fusion.reductions.empty()
                          ? tiles
                          : min(tiles, resident_clusters(plan.gpu, knobs.cluster) * resident_blocks);

  auto kernel =
      KernelBuilder::single_pass("elementwise/row.cuh", "Row", blocks * knobs.cluster, knobs.threads);
  kernel.shape.cluster = knobs.cluster;
  kernel.shape.shared_bytes = shared_bytes(fusion, knobs);
  kernel.resident_blocks = resident_blocks;
  const auto declare_inputs = [&](std::string_view name, auto holds) {
    kernel.member(fmt::format("static constexpr bool {}[{}] = {{{}}};", name, fusion.loads.size() + 1,
                              join(fusion.loads, ", ", [&](const Placement& load) {
                                return holds(load.operand) ? "true" : "false";
                              })));
  };
  const bool can_hoist =
      work.column_sums > 0 && knobs.threads <= persistent_threads(work, knobs.strips, knobs.width);
  declare_inputs("is_hoisted", [&](const Operand& input) { return can_hoist && is_row_invariant(input); });
  declare_inputs("is_prefetched", is_prefetched);
  kernel.constants({{"width", knobs.width},
                    {"strips", knobs.strips},
                    {"across", knobs.across},
                    {"cluster", knobs.cluster},
                    {"prefetch_tiles", prefetch_tiles(fusion, plan.gpu, knobs)},
                    {"passes", passes.count},
                    {"row_reductions", passes.reductions},
                    {"inputs", static_cast<int>(fusion.loads.size())},
                    {"results", passes.results}});
  kernel.flag("is_resident", is_resident(fusion, knobs));
  kernel.member(fmt::format("static constexpr int amax_of_quantized[{}] = {{{}}};",
                            fusion.quantizations.size() + 1, join(passes.amax_of_quantized)));
  kernel.member(fmt::format("static void each_row_reduction(auto visit) {{\n{}}}", passes.visits));
  kernel.size("all_rows", rows);
  render_epilogue(kernel, fusion, frame);

  plan.limit("the number of rows", rows * knobs.cluster, 0, max_extent);
  const auto is_per_row = [&](const Placement& store) { return store.operand.shape != fusion.shape; };
  if (std::any_of(fusion.stores.begin(), fusion.stores.end(), is_per_row))
    plan.limit("the length of a reduced row", frame.column.extent, 1);
  add_step_with_reductions(plan, kernel, fusion, {blocks, frame.column.extent});
}

}  // namespace

constinit const Engine engines::row = make_engine<RowKnobs, emit, resolve_knobs>(
    {.name = "row", .capability = row_capability, .knobs = row_knobs, .applies = applies});

}  // namespace kiln
