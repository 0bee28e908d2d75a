// A float64 value with the error that a correct kernel may have in it. docs/accuracy.md gives the rules.
#pragma once

#include "jit/reference/device/format.cuh"

namespace kiln::reference {

constexpr double f32_roundoff = 0x1p-24;
constexpr double f32_smallest_normal = 0x1p-126;
constexpr double f32_largest = 0x1.fffffep127;

struct alignas(16) Bounded {
  double value;
  double error;

  // False where a correct kernel may give anything, NaN included: the logarithm of a sum that may be
  // negative, say.
  bool determined() const { return error < infinity(); }
};

// The result of f32 arithmetic. `carried` comes from the operands; `relative` and `absolute` are the
// operation's own errors. Subnormal results may be flushed to zero.
inline Bounded in_f32(double value, double carried, double relative, double absolute = 0) {
  if (!(carried < infinity())) return {value, infinity()};
  if (!isfinite(value)) return {value, 0};
  const double error = carried + relative * (fabs(value) + carried) + absolute + f32_smallest_normal;
  if (fabs(value) + error <= f32_largest) return {value, error};
  // An infinite operand makes the operation's own error infinite or NaN, though it gives an exact limit.
  if (!isfinite(error)) return {value, carried};
  return fabs(value) - error > f32_largest ? Bounded{value * infinity(), 0} : Bounded{value, infinity()};
}

// function(a, b), and how far it moves over the operands' ranges. It must be monotonic in each.
template <class Function>
Bounded propagate(Function function, Bounded a, Bounded b = {}) {
  Bounded result{function(a.value, b.value), 0};
  if (!a.determined() || !b.determined()) return {result.value, infinity()};
  const int corners = b.error > 0 ? 4 : a.error > 0 ? 2 : 0;
  KILN_ROLLED
  for (int corner = 0; corner < corners; ++corner) {
    const double moved = function(a.value + (corner % 2 == 0 ? a.error : -a.error),
                                  b.value + (corner / 2 == 0 ? b.error : -b.error));
    if (isnan(moved) != isnan(result.value)) return {result.value, infinity()};
    if (!isnan(moved) && moved != result.value) result.error = fmax(result.error, fabs(moved - result.value));
  }
  return result;
}

// Exact, unless x lies so near a tie that a kernel may round it the other way.
inline Bounded rounded(Bounded x, const Format& format) {
  return propagate([&](double value, double) { return format.round(value); }, x);
}

inline Bounded times(Bounded a, Bounded b) {
  const Bounded product = propagate([](double x, double y) { return x * y; }, a, b);
  return in_f32(product.value, product.error, 2 * f32_roundoff);
}

// 1 if x is not 0, and else 0. The error is 1 where a kernel may decide otherwise.
inline Bounded truth(Bounded x) {
  const bool is_sure = x.error == 0 || (x.determined() && !(fabs(x.value) <= x.error));
  return {x.value != 0 ? 1.0 : 0.0, is_sure ? 0.0 : 1.0};
}

// As the `max` op: a NaN is passed on.
inline double max_or_nan(double a, double b) { return a > b || isnan(a) ? a : b; }

// The errors of the hardware's approximations, with the f32 arithmetic around them.
constexpr double reciprocal_relative_error = 8 * f32_roundoff;  // square roots too
constexpr double tanh_relative_error = 1.25 * 0x1p-11;
constexpr double erf_absolute_error = 2e-6;
inline double exp_relative_error(double x) { return 8 * f32_roundoff * (1 + fabs(x)); }
inline double sine_absolute_error(double x) { return 32 * f32_roundoff + 0x1p-42 * fabs(x); }
inline double log_absolute_error(double result) { return 8 * f32_roundoff * (1 + fabs(result)); }

// The error of a long sum is of_terms * sum(|term|) + of_result * |sum|. Roundings of either sign add up as
// the root of their number. Those of one sign, such as a tensor core's truncation of the running sum, add
// up in full, but follow the sum and not the terms.
struct Accumulation {
  double of_terms;
  double of_result;

  static Accumulation serial(double terms) { return {4 * sqrt(terms) * f32_roundoff, terms * f32_roundoff}; }

  // A reduction adds in a tree, in which no chain is longer than this.
  static Accumulation tree(double terms) { return serial(fmin(terms, 4096)); }

  // Of each operand: tensor cores drop all but 10 bits of its mantissa.
  static constexpr double tf32_truncation = 0x1p-10;

  // FP8 tensor cores keep 13 bits below the largest term. Terms of one sign lose a quarter of that on
  // average, so the charge for 128 covers the longest head.
  static constexpr double fp8_truncation = 0x1p-13;
  static Accumulation of_products(double terms, const Format& operands) {
    const Accumulation wide = serial(terms);
    if (operands.bits > 8) return wide;
    return {wide.of_terms + 8 * fp8_truncation, wide.of_result + fmin(terms, 128) * fp8_truncation};
  }
};

// The error of an element that a kernel stored in `format`, as a fraction of what is allowed.
inline double misfit(double stored, Bounded expected, const Format& format) {
  if (!expected.determined()) return 0;
  if (format.kind == Format::integer) {
    const Bounded wanted = format.bits == 8 ? truth(expected) : expected;
    return fabs(stored - wanted.value) <= wanted.error ? 0 : infinity();
  }
  const double value = format.saturate(expected.value);
  if (isnan(value) || isnan(stored)) return isnan(value) && isnan(stored) ? 0 : infinity();
  // Nothing is rounded into such a format: the op gives a power of two.
  if (format.kind == Format::exponent) return stored == value ? 0 : fabs(stored - value) / expected.error;
  if (isinf(value) || isinf(stored)) {
    const double farthest = value + (stored < 0 ? -expected.error : expected.error);
    return stored == format.round(farthest) ? 0 : infinity();
  }
  return fabs(stored - value) / (expected.error + format.spacing(fabs(value) + expected.error) / 2);
}

}  // namespace kiln::reference
