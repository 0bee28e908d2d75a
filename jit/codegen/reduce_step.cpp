// Emits a launch of elementwise/reduce.cuh.
#include "jit/codegen/reduce_step.h"

#include <algorithm>
#include <array>

#include "jit/support/format.h"

namespace kiln {
namespace {

// Some axes of a tensor, walked in row-major order.
struct Walk {
  Shape extents;
  std::vector<Expr> strides;
};

// Declares the function `name`, from a position in the walk to an offset in elements.
void declare_offset(KernelBuilder& kernel, std::string_view name, const Walk& walk) {
  std::string body;
  for (int axis = static_cast<int>(walk.extents.size()) - 1; axis >= 0; --axis) {
    if (walk.extents[axis] == 1) continue;
    const std::string stride =
        kernel.stride_or_literal(fmt::format("{}_stride{}", name, axis), walk.strides[axis]);
    if (axis == 0) {
      body += fmt::format("  offset += index * {};\n", stride);
    } else {
      const std::string extent = kernel.size(fmt::format("{}_extent{}", name, axis), walk.extents[axis]);
      body += fmt::format("  offset += index % {0} * {1};\n  index /= {0};\n", extent, stride);
    }
  }
  kernel.member(fmt::format(
      "static i64 {}_offset(const Params& params, u64 index) {{\n  i64 offset = 0;\n{}  return offset;\n}}",
      name, body));
}

// Declares each_pair(), and the function of each destination's offsets.
void declare_pairs(KernelBuilder& kernel, List<Operand> sources, List<Operand> destinations,
                   const Shape& kept) {
  std::string visits;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    declare_offset(kernel, fmt::format("result{}", i), {kept, destinations[i].strides});
    const std::string source =
        kernel.address(fmt::format("source{}", i), sources[i].dtype, sources[i].location);
    const std::string destination =
        kernel.address(fmt::format("destination{}", i), destinations[i].dtype, destinations[i].location);
    visits +=
        fmt::format("  visit({0}, {1}, {2} + result{0}_offset(params, result));\n", i, source, destination);
  }
  kernel.member(
      fmt::format("static void each_pair(const Params& params, i64 result, auto visit) {{\n{}}}", visits));
}

}  // namespace

std::string_view reduction_type(Reduction kind) {
  return std::array{"Sum", "Max", "Amax", "Min", "Mean"}.at(static_cast<std::size_t>(kind));
}

void add_reduce_step(PlanBuilder& plan, Reduction kind, const Operand& source, const std::vector<int>& axes,
                     const Operand& destination, int parts) {
  add_reduce_step(plan, kind, List<Operand>(&source, 1), axes, List<Operand>(&destination, 1), parts);
}

void add_reduce_step(PlanBuilder& plan, Reduction kind, List<Operand> sources, const std::vector<int>& axes,
                     List<Operand> destinations, int parts) {
  const Operand& source = sources.front();
  Walk kept;
  Walk reduced;
  for (int axis = 0; axis < std::ssize(source.shape); ++axis) {
    Walk& walk = std::binary_search(axes.begin(), axes.end(), axis) ? reduced : kept;
    walk.extents.push_back(source.shape[axis]);
    walk.strides.push_back(source.strides[axis]);
  }
  // Neighbouring threads follow the contiguous axis, whether that is kept or reduced.
  const bool is_short = element_count(reduced.extents).as_constant().value_or(max_extent) <= 32;
  const bool keeps_contiguous = std::count(kept.strides.begin(), kept.strides.end(), 1) > 0;
  // Few results still fill the GPU if a block takes only one 32-byte sector of each row.
  const std::int64_t results = element_count(kept.extents).as_constant().value_or(max_extent);
  const int across = is_short            ? 32
                     : !keeps_contiguous ? 1
                     : results <= 8192   ? 32 / source.element_bytes()
                                         : 32;
  // With few blocks, the time is that of one thread's loads in turn.
  const int threads = keeps_contiguous && !is_short && parts == 1 && results <= 2048 ? 1024 : 256;

  auto kernel = KernelBuilder::single_pass("elementwise/reduce.cuh", "Reduce",
                                           ceil_div(element_count(kept.extents), across), threads);
  kernel.shape.grid[1] = parts;
  kernel.shape.grid[2] = std::ssize(sources);
  kernel.shape.shared_bytes = 4 * threads;
  kernel.type("Reduction", reduction_type(kind));
  kernel.constant("across", across);
  kernel.constant("pairs", static_cast<int>(sources.size()));
  kernel.stride("results", element_count(kept.extents));
  kernel.stride("reduced", element_count(reduced.extents));
  declare_offset(kernel, "kept", kept);
  declare_offset(kernel, "reduced", reduced);
  declare_pairs(kernel, sources, destinations, kept.extents);
  plan.limit("the number of results of a reduction", kernel.shape.grid[0]);
  plan.add_step(kernel);
}

}  // namespace kiln
