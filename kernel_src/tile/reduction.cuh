// The kinds of reduction. Each folds in a fixed order, so a result is the same on every run.
#pragma once

#include "ptx/math.cuh"
#include "ptx/thread.cuh"

namespace kiln {

struct Sum {
  static float empty() { return 0; }
  static float fold(float total, float x) { return total + x; }
};

struct Max {
  static float empty() { return -infinity(); }
  static float fold(float total, float x) { return max_or_nan(total, x); }
};

struct Amax {
  static float empty() { return 0; }
  static float fold(float total, float x) { return max_or_nan(total, fabsf(x)); }
};

// Every lane gets the total of its group of `Lanes` neighbours.
template <class Reduction, int Lanes = 32>
float fold_lanes(float total) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    total = Reduction::fold(total, __shfl_xor_sync(full_mask, total, distance));
  }
  return total;
}

}  // namespace kiln
