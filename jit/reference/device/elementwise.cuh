// Pointwise ops, casts and reductions.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

// In the order of PointwiseKind, which device code cannot include.
// clang-format off
enum class Function {
  add, sub, mul, div, max, min,
  relu, gelu, gelu_tanh, silu, sigmoid, tanh, exp, log, sqrt, rsqrt, abs, neg, identity,
};
// clang-format on

inline double exactly(Function function, double x, double y) {
  constexpr double root_half = 0.7071067811865476;
  constexpr double root_two_over_pi = 0.7978845608028654;
  switch (function) {
    case Function::add: return x + y;
    case Function::sub: return x - y;
    case Function::mul: return x * y;
    case Function::div: return x / y;
    case Function::max: return max_or_nan(x, y);
    case Function::min: return -max_or_nan(-x, -y);
    case Function::relu: return max_or_nan(x, 0);
    case Function::gelu: return x / 2 * (1 + erf(x * root_half));
    case Function::gelu_tanh: return x / 2 * (1 + tanh(root_two_over_pi * (x + 0.044715 * x * x * x)));
    case Function::silu: return x / (1 + exp(-x));
    case Function::sigmoid: return 1 / (1 + exp(-x));
    case Function::tanh: return tanh(x);
    case Function::exp: return exp(x);
    case Function::log: return log(x);
    case Function::sqrt: return sqrt(x);
    case Function::rsqrt: return 1 / sqrt(x);
    case Function::abs: return fabs(x);
    case Function::neg: return -x;
    case Function::identity: break;
  }
  return x;
}

inline Bounded apply(Function function, Bounded x, Bounded y) {
  const Bounded result = propagate([&](double a, double b) { return exactly(function, a, b); }, x, y);
  const auto adding = [&](double relative, double absolute = 0) {
    return in_f32(result.value, result.error, relative, absolute);
  };
  const double half_x = (fabs(x.value) + x.error) / 2;
  const double sigmoid_error = exp_relative_error(fmin(x.value, 0.0)) + reciprocal_relative_error;
  // The activations are not monotonic: each has a dip, under 0.3 deep, between -1.5 and -0.5.
  const double dip = fabs(x.value + 1) < x.error + 0.5 ? fmin(x.error * x.error, 0.3) : 0;
  switch (function) {
    case Function::add:
    case Function::sub:
    case Function::mul: return adding(2 * f32_roundoff);
    case Function::div:
      if (y.error > 0 && fabs(y.value) <= y.error) return {result.value, infinity()};
      return adding(reciprocal_relative_error);
    case Function::sqrt:
    case Function::rsqrt: return adding(reciprocal_relative_error);
    case Function::gelu: return adding(8 * f32_roundoff, half_x * erf_absolute_error + dip);
    case Function::gelu_tanh: return adding(8 * f32_roundoff, half_x * tanh_relative_error + dip);
    // The sigmoid inside it may be flushed to zero.
    case Function::silu: return adding(sigmoid_error, 8 * half_x * f32_smallest_normal + dip);
    case Function::sigmoid: return adding(sigmoid_error);
    case Function::tanh: return adding(tanh_relative_error);
    case Function::exp: return adding(exp_relative_error(x.value));
    case Function::log: return adding(0, log_absolute_error(result.value));
    default: return result;
  }
}

// Operands arrive broadcast to the shape of the result, which is dense.
struct Pointwise {
  static constexpr const char* name = "Pointwise";

  Function function;
  Array x, y, result;

  void operator()(i64 index) const {
    result.store(index, apply(function, x[index], y.data != nullptr ? y[index] : Bounded{}));
  }
};

struct Cast {
  static constexpr const char* name = "Cast";

  Format format;
  Array x, result;

  void operator()(i64 index) const { result.store(index, rounded(x[index], format)); }
};

// One pass of a reduction: folds `terms` elements into `parts`, for each element of the result.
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
