// The arithmetic of a plain kernel, to hold the reference's bounds against.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <span>

#include "test/support/cpu_trial.h"

namespace kiln {

float round_to(DType dtype, double number);

// One accumulator of a tensor core. Each step aligns the running sum and the step's products to the largest
// of them, and truncates what falls below the accumulator's width. f32 operands take fused multiply-adds.
float plain_dot(DType operands, std::span<const float> a, std::span<const float> b);

// The keys that a query sees, from `first` up to `end`. There are none where `end` is the smaller.
struct KeyRange {
  int first, end;
};
KeyRange visible_keys(const AttentionOptions& options, int query, int queries, int keys);

// tanh.approx at its worst, upwards for odd keys and downwards for even ones.
inline double worst_tanh(double x, int key) { return std::tanh(x) * (1 + (key % 2 * 2 - 1) * 0x1p-11); }

inline void check_passes(const Verdict& verdict) { CHECK_MESSAGE(verdict.passed, verdict.message); }

// Equal but for float64's own rounding.
void check_close(const Numbers& actual, const Numbers& expected);

}  // namespace kiln
