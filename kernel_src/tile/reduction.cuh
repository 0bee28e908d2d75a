// The kinds of reduction. Each folds in a fixed order, so a result is the same on every run.
#pragma once

#include "ptx/math.cuh"
#include "ptx/thread.cuh"

namespace kiln {

struct Sum {
  static float empty() { return 0; }
  static float fold(float partial, float x) { return partial + x; }
};

struct Max {
  static float empty() { return -infinity(); }
  static float fold(float partial, float x) { return max_or_nan(partial, x); }
};

struct Min {
  static float empty() { return infinity(); }
  static float fold(float partial, float x) { return min_or_nan(partial, x); }
};

// A kernel divides the sum by the number of terms.
struct Mean : Sum {};

struct Amax {
  static float empty() { return 0; }
  static float fold(float partial, float x) { return max_or_nan(partial, fabsf(x)); }
};

// Every lane gets the result for its group of `Lanes` neighbours.
template <class Reduction, int Lanes = 32>
float fold_lanes(float partial) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    partial = Reduction::fold(partial, __shfl_xor_sync(full_mask, partial, distance));
  }
  return partial;
}

}  // namespace kiln
