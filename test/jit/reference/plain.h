// The arithmetic of a plain kernel, to hold the reference's bounds against.
#pragma once

#include <doctest/doctest.h>

#include <span>

#include "test/support/cpu_trial.h"

namespace kiln {

float round_to(DType dtype, double number);

// One accumulator of a tensor core. Each step aligns the running sum and the step's products to the largest
// of them, and truncates what falls below the accumulator's width. f32 operands take fused multiply-adds.
float plain_dot(DType operands, std::span<const float> a, std::span<const float> b);

inline void check_passes(const Verdict& verdict) { CHECK_MESSAGE(verdict.passed, verdict.message); }

// Equal but for float64's own rounding.
void check_close(const Numbers& actual, const Numbers& expected);

}  // namespace kiln
