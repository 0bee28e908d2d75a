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

// The hardware's sine is accurate only from -pi to pi, and rotary embeddings reach 10^5. The two constants
// add up to 2 pi within 2^-47.
inline float reduce_angle(float x) {
  const float turns = rintf(x * 0.159154943f);
  return fmaf(turns, 1.74845560e-07f, fmaf(turns, -6.28318548f, x));
}
inline float sin(float x) { return fast_sin(reduce_angle(x)); }
inline float cos(float x) { return fast_cos(reduce_angle(x)); }

// Of two floats or two integers.
inline bool eq(auto a, auto b) { return a == b; }
inline bool ne(auto a, auto b) { return a != b; }
inline bool lt(auto a, auto b) { return a < b; }
inline bool le(auto a, auto b) { return a <= b; }
inline bool gt(auto a, auto b) { return a > b; }
inline bool ge(auto a, auto b) { return a >= b; }
inline auto select(float condition, auto a, auto b) { return condition != 0 ? a : b; }

inline bool logical_and(float a, float b) { return (a != 0) & (b != 0); }
inline bool logical_or(float a, float b) { return (a != 0) | (b != 0); }
inline bool logical_not(float x) { return x == 0; }

// Integers wrap around, which C++ allows only unsigned ones to do.
inline int add(int a, int b) { return static_cast<u32>(a) + b; }
inline int sub(int a, int b) { return static_cast<u32>(a) - b; }
inline int mul(int a, int b) { return static_cast<u32>(a) * b; }
// Rounds down, as Python's // does. Division by 0 gives 0.
inline int floor_div(int a, int b) {
  if (b == 0 || b == -1) return mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
// It saturates, and gives 0 for NaN.
inline int floor(float x) { return __float2int_rd(x); }
inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int neg(int x) { return sub(0, x); }
inline int abs(int x) { return max(x, neg(x)); }
inline int identity(int x) { return x; }

template <class Element>
float cast(float x) {
  return widen(narrow<Element>(x));
}

}  // namespace kiln::ops

// Their derivatives, from the result y and the operands, for attention's score functions.
namespace kiln::slopes {

struct Both {
  float by_a, by_b;
};

inline Both add(float, float, float) { return {1, 1}; }
inline Both sub(float, float, float) { return {1, -1}; }
inline Both mul(float, float a, float b) { return {b, a}; }
inline Both div(float y, float, float b) { return {fast_divide(1, b), fast_divide(-y, b)}; }
// A tie is shared evenly, as in PyTorch.
inline float share(float winner, float other) { return winner > other ? 1 : winner == other ? 0.5f : 0; }
inline Both max(float, float a, float b) { return {share(a, b), share(b, a)}; }
inline Both min(float, float a, float b) { return {share(b, a), share(a, b)}; }

inline float identity(float, float) { return 1; }
inline float floor(float, float) { return 0; }
inline float neg(float, float) { return -1; }
inline float abs(float, float x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }
inline float relu(float, float x) { return x > 0 ? 1 : 0; }
inline float exp(float y, float) { return y; }
inline float log(float, float x) { return fast_reciprocal(x); }
inline float sqrt(float y, float) { return 0.5f * fast_reciprocal(y); }
inline float rsqrt(float y, float) { return -0.5f * y * y * y; }
inline float tanh(float y, float) { return fmaf(-y, y, 1); }
inline float sigmoid(float y, float) { return y * (1 - y); }
inline float silu(float y, float x) { return y + ops::sigmoid(x) * (1 - y); }
inline float sin(float, float x) { return ops::cos(x); }
inline float cos(float, float x) { return -ops::sin(x); }

// Phi(x) + x * phi(x).
inline float gelu(float, float x) { return normcdff(x) + 0.398942280f * x * ops::exp(-0.5f * x * x); }

// Through a sigmoid, since the error of the hardware's tanh would grow with x.
inline float gelu_tanh(float, float x) {
  const float gate = ops::sigmoid(2 * x * fmaf(0.0356774081f, x * x, 0.7978845608f));
  return gate + 2 * x * gate * (1 - gate) * fmaf(0.107032224f, x * x, 0.7978845608f);
}

}  // namespace kiln::slopes
