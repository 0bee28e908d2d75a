// The part of a problem that one engine computes.
#include "jit/fusion/group.h"

#include <bit>

namespace kiln {

std::int64_t Quantization::block_along(int axis) const {
  if (data.stride(axis) == 0) return 1;
  const std::int64_t extent = data.shape.end()[axis].as_constant().value_or(0);
  const bool is_covered = scales.block_along(axis) == 0 && extent > 0 && extent <= max_extent / 2;
  return is_covered ? static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(extent))
                    : scales.block_along(axis);
}

}  // namespace kiln
