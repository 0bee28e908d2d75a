// The views that are not strided copies.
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

// For each place along a scatter's axis: which index names it, or -1. Where several do, any may win.
struct FindWriters {
  static constexpr const char* name = "FindWriters";

  Array indices, writers;

  void operator()(i64 place) const {
    Bounded writer{-1, 0};
    for (i64 i = 0; i < indices.count(); ++i) {
      const Bounded index = indices.load(i);
      const bool is_here = index.value == static_cast<double>(place);
      if (index.error > 0 || (is_here && writer.value >= 0)) writer.error = infinity();
      if (is_here) writer.value = static_cast<double>(i);
    }
    writers.store(place, writer);
  }
};

// There are `count` indices.
struct Scatter {
  static constexpr const char* name = "Scatter";

  i64 count, inner;
  Array data, writers, updates, result;

  void operator()(i64 index) const {
    const i64 extent = writers.count();
    const Bounded writer = writers.load(index / inner % extent);
    const Bounded element =
        writer.value < 0
            ? data.load(index)
            : updates.load((index / inner / extent * count + static_cast<i64>(writer.value)) * inner +
                           index % inner);
    result.store(index, {element.value, writer.error > 0 ? infinity() : element.error});
  }
};

}  // namespace kiln::reference
