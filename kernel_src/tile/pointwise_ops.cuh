// The pointwise ops of a graph, by the names that they have there. An epilogue is unrolled over every
// accumulator, so each op is a few instructions with no branch.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace kiln::ops {

// The intrinsics are never contracted into a fused multiply-add, so every kernel rounds alike.
inline float add(float a, float b) { return __fadd_rn(a, b); }
inline float sub(float a, float b) { return __fsub_rn(a, b); }
inline float mul(float a, float b) { return __fmul_rn(a, b); }
inline float div(float a, float b) { return fast_divide(a, b); }
inline float max(float a, float b) { return max_or_nan(a, b); }
inline float min(float a, float b) { return min_or_nan(a, b); }

inline float identity(float x) { return x; }
inline float neg(float x) { return -x; }
inline float abs(float x) { return fabsf(x); }
inline float relu(float x) { return max_or_nan(x, 0); }
inline float exp(float x) { return fast_exp2(x * log2_e); }
inline float log(float x) { return fast_log2(x) * ln_2; }
inline float sqrt(float x) { return fast_sqrt(x); }
inline float rsqrt(float x) { return fast_rsqrt(x); }
inline float tanh(float x) { return fast_tanh(x); }
inline float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -log2_e)); }
inline float silu(float x) { return x * sigmoid(x); }

inline float gelu_tanh(float x) {
  const float half = 0.5f * x;
  return fmaf(half, fast_tanh(x * fmaf(0.0356774081f, x * x, 0.7978845608f)), half);
}

// x * Phi(x) is relu(x) - |x| * Phi(-|x|). The polynomial is a fit of log2 Phi(-a) for a up to 6, past which
// Phi(-a) is under 1e-9.
inline float gelu(float x) {
  const float a = fminf(fabsf(x), 6);
  float tail = 2.38606909e-05f;
  tail = fmaf(tail, a, -0.000689335044f);
  tail = fmaf(tail, a, 0.00782348825f);
  tail = fmaf(tail, a, -0.0530276473f);
  tail = fmaf(tail, a, -0.459041525f);
  tail = fmaf(tail, a, -1.15112184f);
  tail = fmaf(tail, a, -1);
  return fmaf(-a, fast_exp2(tail), relu(x));
}

template <class Element>
float cast(float x) {
  return widen(narrow<Element>(x));
}

}  // namespace kiln::ops
