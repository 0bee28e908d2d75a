// The special-function unit's approximations, and a minimum and maximum that keep NaN.
#pragma once

namespace kiln {

constexpr float log2_e = 1.4426950408889634f;
constexpr float ln_2 = 0.6931471805599453f;
constexpr float lowest_finite = -0x1.fffffep127f;

inline float infinity() { return __int_as_float(0x7f800000); }

#define KILN_UNARY(name, instruction)               \
  inline float name(float x) {                      \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
KILN_UNARY(fast_exp2, "ex2.approx.ftz.f32")
KILN_UNARY(fast_log2, "lg2.approx.f32")
KILN_UNARY(fast_reciprocal, "rcp.approx.ftz.f32")
KILN_UNARY(fast_sqrt, "sqrt.approx.f32")
KILN_UNARY(fast_rsqrt, "rsqrt.approx.f32")
KILN_UNARY(fast_tanh, "tanh.approx.f32")
KILN_UNARY(fast_sin, "sin.approx.f32")
KILN_UNARY(fast_cos, "cos.approx.f32")
#undef KILN_UNARY

#define KILN_BINARY(name, instruction)                          \
  inline float name(float a, float b) {                         \
    float y;                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); \
    return y;                                                   \
  }
KILN_BINARY(fast_divide, "div.full.f32")
KILN_BINARY(max_or_nan, "max.NaN.f32")
KILN_BINARY(min_or_nan, "min.NaN.f32")
#undef KILN_BINARY

}  // namespace kiln
