// One pass of a reduction: folds `terms` elements into `parts`, for each element of the result.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

struct Reduce {
  static constexpr const char* name = "Reduce";

  bool is_sum;    // else a maximum
  bool absolute;  // of the magnitudes
  // The first pass of a sum charges for the terms, and the last for the result.
  Accumulation accumulation;
  i64 terms, parts;
  Array x;       // the reduced axes come last
  Array result;  // dense, [..., parts]

  void operator()(i64 index) const {
    const i64 first = index / parts * terms;
    Bounded total{is_sum || absolute ? 0 : -infinity(), 0};
    for (i64 i = index % parts; i < terms; i += parts) {
      Bounded term = x[first + i];
      if (absolute) term.value = fabs(term.value);
      if (is_sum) {
        total.value += term.value;
        total.error += term.error + (isfinite(term.value) ? accumulation.of_terms * fabs(term.value) : 0);
      } else {
        total = propagate([](double a, double b) { return max_or_nan(a, b); }, total, term);
      }
    }
    result.store(index, is_sum ? in_f32(total.value, total.error, accumulation.of_result) : total);
  }
};

}  // namespace kiln::reference
