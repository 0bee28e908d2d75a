// Pointwise ops, casts and reductions.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

// In the order of PointwiseKind, which device code cannot include.
// clang-format off
enum class Function {
  add, sub, mul, div, floor_div, max, min, eq, ne, lt, le, gt, ge, logical_and, logical_or, select,
  relu, gelu, gelu_tanh, silu, sigmoid, tanh, exp, log, sqrt, rsqrt, abs, neg, sin, cos, floor,
  logical_not, identity,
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
    case Function::floor_div: return y == 0 ? 0 : floor(x / y);
    case Function::max: return max_or_nan(x, y);
    case Function::min: return -max_or_nan(-x, -y);
    case Function::eq: return x == y;
    case Function::ne: return x != y;
    case Function::lt: return x < y;
    case Function::le: return x <= y;
    case Function::gt: return x > y;
    case Function::ge: return x >= y;
    case Function::logical_and: return x != 0 && y != 0;
    case Function::logical_or: return x != 0 || y != 0;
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
    case Function::sin: return sin(x);
    case Function::cos: return cos(x);
    case Function::floor: return isnan(x) ? 0 : fmin(fmax(floor(x), -0x1p31), 0x1p31 - 1);
    case Function::logical_not: return x == 0;
    case Function::select:
    case Function::identity: break;
  }
  return x;
}

// Where the condition is in doubt, the bound covers both.
inline Bounded select(Bounded condition, Bounded a, Bounded b) {
  const Bounded is_true = truth(condition), taken = is_true.value != 0 ? a : b,
                other = is_true.value != 0 ? b : a;
  if (is_true.error == 0) return taken;
  const double gap = a.value == b.value ? 0 : fabs(a.value - b.value);
  return {taken.value, isnan(gap) ? infinity() : fmax(taken.error, gap + other.error)};
}

// Of a function that is monotonic in each operand.
inline Bounded without_rounding(Function function, Bounded x, Bounded y) {
  return propagate([&](double a, double b) { return exactly(function, a, b); }, x, y);
}

// In i32, which wraps around.
inline Bounded apply_to_integers(Function function, Bounded x, Bounded y) {
  const Bounded result = without_rounding(function, x, y);
  // A product can be too long for a double.
  const i64 exact = function == Function::mul ? static_cast<i64>(x.value) * static_cast<i64>(y.value)
                                              : static_cast<i64>(result.value);
  const double error = function == Function::abs ? x.error : result.error;
  const bool may_wrap = error > 0 && fabs(result.value) + error >= 0x1p31;
  return {static_cast<double>(static_cast<int>(static_cast<u32>(exact))), may_wrap ? infinity() : error};
}

inline Bounded apply(Function function, Bounded x, Bounded y) {
  const Bounded result = without_rounding(function, x, y);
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
    case Function::floor_div:
    case Function::floor:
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
    case Function::sin:
    case Function::cos: return in_f32(result.value, x.error, 0, sine_absolute_error(x.value));
    case Function::eq:
    case Function::ne:
    case Function::lt:
    case Function::le:
    case Function::gt:
    case Function::ge: return {result.value, truth({x.value - y.value, x.error + y.error}).error};
    case Function::logical_and:
    case Function::logical_or:
    case Function::logical_not: {
      // The least and the most that each truth may be.
      const auto bound = [](Bounded operand, double end) {
        return truth(operand).error > 0 ? end : truth(operand).value;
      };
      return {result.value, fabs(exactly(function, bound(x, 1), bound(y, 1)) -
                                 exactly(function, bound(x, 0), bound(y, 0)))};
    }
    default: return result;
  }
}

// Operands arrive broadcast to the shape of the result, which is dense.
struct Pointwise {
  static constexpr const char* name = "Pointwise";

  Function function;
  bool in_integers;
  Array x, y, z, result;

  void operator()(i64 index) const {
    const Bounded a = x[index], b = y.data != nullptr ? y[index] : Bounded{};
    if (function == Function::select) return result.store(index, select(a, b, z[index]));
    result.store(index, in_integers ? apply_to_integers(function, a, b) : apply(function, a, b));
  }
};

// Fills a dense array with each element's index along one axis.
struct Iota {
  static constexpr const char* name = "Iota";

  int axis;
  Array result;

  void operator()(i64 index) const {
    result.store(index, {static_cast<double>(index / result.stride[axis] % result.shape[axis]), 0});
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

  Function fold;  // add, max or min
  bool absolute;  // of the magnitudes
  i64 divisor;    // of the result; -1 for none
  // The first pass of a sum charges for the terms, and the last for the result.
  Accumulation accumulation;
  i64 terms, parts;
  Array x;       // the reduced axes come last
  Array result;  // dense, [..., parts]

  void operator()(i64 index) const {
    const i64 first = index / parts * terms;
    const bool is_sum = fold == Function::add;
    Bounded total{is_sum || absolute ? 0 : fold == Function::max ? -infinity() : infinity(), 0};
    for (i64 i = index % parts; i < terms; i += parts) {
      Bounded term = x[first + i];
      if (absolute) term.value = fabs(term.value);
      if (is_sum) {
        total.value += term.value;
        total.error += term.error + (isfinite(term.value) ? accumulation.of_terms * fabs(term.value) : 0);
      } else {
        total = propagate(
            [&](double a, double b) {
              return fold == Function::max ? max_or_nan(a, b) : -max_or_nan(-a, -b);
            },
            total, term);
      }
    }
    if (is_sum) total = in_f32(total.value, total.error, accumulation.of_result);
    if (divisor >= 0)
      total = in_f32(total.value / divisor, total.error / larger(divisor, 1), reciprocal_relative_error);
    result.store(index, total);
  }
};

}  // namespace kiln::reference
