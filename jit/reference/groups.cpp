// Evaluates a grouped GEMM as one plain GEMM for each group.
#include "jit/reference/groups.h"

#include <algorithm>

#include "jit/reference/device/elementwise.cuh"
#include "jit/reference/device/matmul.cuh"

namespace kiln::reference {
namespace {

using Form = GroupedMatmulOp::Form;

// Without its first axis.
Array member(const Array& array, std::int64_t index) {
  Array one = slice(array, 0, index, 1);
  std::copy_n(array.shape + 1, --one.rank, one.shape);
  std::copy_n(array.stride + 1, one.rank, one.stride);
  return one;
}

}  // namespace

std::vector<GroupRange> group_ranges(Processor& processor, Form form, const Array& offsets,
                                     std::int64_t extent) {
  std::vector<GroupRange> ranges;
  std::int64_t start = 0;
  for (const double number : read_values(processor, offsets)) {
    const std::int64_t end = std::clamp(static_cast<std::int64_t>(number), start, extent);
    ranges.push_back({start, end - start});
    if (form != Form::masked_rows) start = end;
  }
  // What lies before the first offset is in no group.
  if (form != Form::masked_rows) ranges.erase(ranges.begin());
  return ranges;
}

void multiply_groups(Processor& processor, const GroupedMatmulOp& op, const Array& a, const Array& b,
                     const Array& offsets, const Array& bias, const Array& result) {
  const bool divides_k = op.form == Form::packed_k;
  processor.fill(result.data, 0, result.count() * sizeof(Bounded));
  std::int64_t group = 0;
  for (const auto [first, count] :
       group_ranges(processor, op.form, offsets, a.shape[a.rank - (divides_k ? 1 : 2)])) {
    const Array left =
        slice(op.form == Form::masked_rows ? member(a, group) : a, divides_k ? 1 : 0, first, count);
    const Array right = divides_k ? slice(b, 0, first, count) : member(b, group);
    Array part = op.form == Form::packed_rows ? result : member(result, group);
    if (!divides_k) part = slice(part, 0, first, count);

    const Matmul task{Accumulation::of_products(right.shape[0], format_of(op.operand_dtype)), left, right,
                      part};
    processor.run(task, task.blocks());
    if (bias.data != nullptr) {
      processor.run(
          Pointwise{Function::add, false, part, broadcast(member(bias, group), extents_of(part)), {}, part},
          part.count());
    }
    ++group;
  }
}

}  // namespace kiln::reference
