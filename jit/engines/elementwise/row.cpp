// The engine of elementwise/row.cuh, which takes any chain of pointwise ops and reductions over the last
// axis.
#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "jit/codegen/epilogue.h"
#include "jit/codegen/occupancy.h"
#include "jit/codegen/reduce_step.h"
#include "jit/engines/elementwise/knobs.h"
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
    knob(&RowKnobs::stages, "stages", {0, 4}, keeps_bits),
};

// Elements of a row that a thread holds: as a rule, and at most.
constexpr int usual_elements = 16, most_elements = 32;
constexpr int least_threads = 128, most_threads = 512;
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

// A long chain has many values live for each element.
bool is_heavy(const FusionGroup& fusion) { return fusion.epilogue.size() > 48 || fusion.loads.size() > 8; }

bool is_resident(const FusionGroup& fusion, const RowKnobs& knobs) {
  return fusion.shape.back().as_constant().value_or(max_extent) <=
         knobs.width * knobs.strips * knobs.across * knobs.cluster;
}

// Each input's place among those that cp.async can copy in whole strips, or -1.
struct StagedInputs {
  StagedInputs(const FusionGroup& fusion, const RowKnobs& knobs) {
    for (const auto& [value, input] : fusion.loads) {
      const bool is_staged = input.is_strided() && input.shape == fusion.shape && input.stride(-1) == 1 &&
                             knobs.width == 8 && input.element_bytes() == 2 && input.align >= 16;
      places.push_back(is_staged ? count++ : -1);
    }
  }

  int count = 0;
  std::vector<int> places;
};

int shared_bytes(const FusionGroup& fusion, const RowKnobs& knobs) {
  const int partials = std::max(Passes(fusion).reductions * knobs.cluster * knobs.threads / 32, 1);
  const int strips = knobs.threads * knobs.strips;
  const int stages = 4 * knobs.stages * StagedInputs(fusion, knobs).count * strips;
  const int column_sums =
      !fusion.reductions.empty() && knobs.threads > knobs.across ? strips * knobs.width : 0;
  return static_cast<int>(round_up(16 + 8 * partials, 16) +
                          round_up(4 * std::max({stages, column_sums, 1}), 16));
}

int resident_blocks(const FusionGroup& fusion, const RowKnobs& knobs) {
  if (!fusion.reductions.empty()) return std::max(most_threads / knobs.threads, 1);
  // One block runs while the other waits for its cluster. That leaves registers for one input.
  const auto varies = [](const Placement& load) { return load.operand.stride(-1) != 0; };
  const bool is_light =
      !is_heavy(fusion) && std::count_if(fusion.loads.begin(), fusion.loads.end(), varies) == 1;
  return knobs.cluster > 1 && knobs.threads <= most_threads && is_light ? 2 : 1;
}

Unsupported resolve_knobs(const FusionGroup& fusion, const GpuProfile& gpu, RowKnobs& knobs) {
  derive(knobs, knobs.width, strip_width(fusion));
  const std::int64_t all_strips =
      ceil_div(fusion.shape.back().as_constant().value_or(assumed_columns), knobs.width);
  const int usual_strips = knobs.strips != derived
                               ? knobs.strips
                               : std::max((is_heavy(fusion) ? 4 : usual_elements) / knobs.width, 1);
  const int most_strips =
      knobs.strips != derived || is_heavy(fusion) ? usual_strips : most_elements / knobs.width;
  const auto power_of_two = [](std::int64_t least) {
    return static_cast<int>(std::bit_ceil<std::uint64_t>(least));
  };

  int lanes_of_block = 1;
  for (const Quantization& one : fusion.quantizations) {
    if (!scales_whole_rows(one))
      lanes_of_block = std::max(lanes_of_block, static_cast<int>(one.block_along(-1)) / knobs.width);
  }
  const bool sums_columns = !fusion.reductions.empty();
  std::int64_t wanted = ceil_div(all_strips, usual_strips);
  // On an H100, a block of 128 threads with one strip each was 4% faster than one of 64 with two.
  if (wanted > 32 && knobs.strips == derived && !sums_columns)
    wanted = std::max(wanted, std::min<std::int64_t>(all_strips, least_threads));
  const bool can_cluster = gpu.has(Feature::clusters) && !sums_columns && fusion.shape.back().as_constant();
  // A block has no loads in flight while it reduces, so an SM needs several. Long rows take half-sized ones.
  const std::int64_t least_across = ceil_div(all_strips, most_strips);
  const bool halves = can_cluster && least_across >= most_threads && least_across <= 8 * most_threads / 2;
  derive(knobs, knobs.across,
         wanted <= 32 ? std::max(power_of_two(wanted), lanes_of_block)
                      : static_cast<int>(
                            std::min<std::int64_t>(round_up(wanted, 32), most_threads / (halves ? 2 : 1))));
  const int blocks = power_of_two(ceil_div(all_strips, knobs.across * most_strips));
  derive(knobs, knobs.cluster, can_cluster && blocks <= 8 ? blocks : 1);
  // The sums of columns need every strip of a row in registers.
  const std::int64_t needed = ceil_div(all_strips, knobs.across * knobs.cluster);
  derive(knobs, knobs.strips,
         needed <= most_strips || sums_columns ? static_cast<int>(needed) : usual_strips);
  // Each block leaves a row of partial sums, which a second launch must read, so there should be few.
  const int wanted_threads = knobs.across <= 32 ? least_threads : sums_columns ? most_threads : 0;
  derive(knobs, knobs.threads, knobs.across * std::max(wanted_threads / knobs.across, 1));
  const bool can_stage = sums_columns && StagedInputs(fusion, knobs).count > 0;
  RowKnobs staged = knobs;
  staged.stages = 1;
  const bool stage_fits =
      shared_bytes(fusion, staged) <= shared_bytes_per_block(gpu, resident_blocks(fusion, knobs));
  derive(knobs, knobs.stages, can_stage && stage_fits && knobs.across > 32 ? 1 : 0);

  if (knobs.stages > 0 && !can_stage)
    return "stages need sums of columns, and 16-bit inputs that are aligned to 16 bytes";
  if (strip_width(fusion) % knobs.width != 0) return "width must divide 8 and the length of a row";
  if (!std::has_single_bit<unsigned>(knobs.cluster)) return "cluster must be a power of two";
  if (std::max(knobs.across, 32) % std::min(knobs.across, 32) != 0 || knobs.threads % knobs.across != 0)
    return "across must divide a warp, or be whole warps that divide the block";
  if (knobs.cluster > 1 && (!can_cluster || knobs.across <= 32 || knobs.across != knobs.threads))
    return "these rows cannot be shared by a cluster";
  if (!fusion.quantizations.empty() && (knobs.width != strip_width(fusion) || knobs.across < lanes_of_block))
    return "a block of scales must belong to neighbouring lanes";
  if (sums_columns && !is_resident(fusion, knobs)) return "sums of columns need the whole row in registers";
  if (knobs.width * knobs.strips > 2 * most_elements) return "a thread cannot hold so many elements";
  return shared_memory_misfit(shared_bytes(fusion, knobs), gpu);
}

void emit(const FusionGroup& fusion, const RowKnobs& knobs, PlanBuilder& plan) {
  const Frame frame = row_frame(fusion);
  const Passes passes(fusion);
  const int block_rows = knobs.threads / knobs.across;
  const Expr rows = frame.matrices() * frame.row.extent;
  const Expr tiles = ceil_div(rows, block_rows) * min(frame.column.extent, 1);
  const Expr blocks =
      fusion.reductions.empty() ? tiles : min(tiles, plan.gpu.sm_count * resident_blocks(fusion, knobs));

  auto kernel =
      KernelBuilder::single_pass("elementwise/row.cuh", "Row", blocks * knobs.cluster, knobs.threads);
  kernel.shape.cluster = knobs.cluster;
  kernel.shape.shared_bytes = shared_bytes(fusion, knobs);
  kernel.resident_blocks = resident_blocks(fusion, knobs);
  const StagedInputs staged(fusion, knobs);
  kernel.member(fmt::format("static constexpr int staged_index[{}] = {{{}}};", staged.places.size() + 1,
                            join(staged.places)));
  kernel.constants({{"width", knobs.width},
                    {"strips", knobs.strips},
                    {"across", knobs.across},
                    {"cluster", knobs.cluster},
                    {"stages", knobs.stages},
                    {"staged_inputs", staged.count},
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
