// The one view that is not a strided copy.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

// All three arrays are dense, and `inner` elements follow the gathered axis.
struct Gather {
  static constexpr const char* name = "Gather";

  i64 extent, inner;
  double missing;
  Array data, indices, result;

  void operator()(i64 index) const {
    const i64 count = indices.count();
    const Bounded place = indices.load(index / inner % count);
    const bool is_inside = place.value >= 0 && place.value < static_cast<double>(extent);
    Bounded element{missing, 0};
    if (is_inside)
      element =
          data.load((index / inner / count * extent + static_cast<i64>(place.value)) * inner + index % inner);
    result.store(index, {element.value, place.error > 0 ? infinity() : element.error});
  }
};

}  // namespace kiln::reference
