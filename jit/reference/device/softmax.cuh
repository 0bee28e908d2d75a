// One query's running softmax, and the bounds on what attention derives from it.
#pragma once

#include "jit/reference/device/matmul.cuh"

namespace kiln::reference {

constexpr double log2_e = 1.4426950408889634;
// How many times the root of their squares independent errors may add up to.
constexpr double independent_deviations = 4;

// exp(logit - max), where a logit of -inf gives 0 even if it is the maximum.
inline double unnormalized_p(double logit, double max) { return logit == -infinity() ? 0 : exp(logit - max); }

// The relative error of a logit's P. Kernels take two exponentials: of the logit, and of a rescaling.
inline double p_error(Bounded logit) {
  if (isinf(logit.value)) return logit.error;
  return expm1(logit.error) + (isnan(logit.value) ? 0 : 2 * exp_relative_error(logit.value));
}

// Here P is unnormalized: it is relative to `row_max`.
struct Softmax {
  double row_max;      // of all logits, the sink included
  double key_max;      // of the keys' logits
  double row_sum;      // of P
  double sum_error;    // of each P times its relative error
  double worst_error;  // the largest relative error of a P
  double rescale;      // what the last raise_max() did to the P before it
  int keys;            // visible so far

  static Softmax empty() { return {-infinity(), -infinity(), 0, 0, 0, 1, 0}; }

  void raise_max(double logit) {
    const double raised = fmax(row_max, logit);
    rescale = unnormalized_p(row_max, raised);
    row_max = raised;
    row_sum *= rescale;
    sum_error *= rescale;
  }

  void add(double p, double error) {
    row_sum += p;
    sum_error += (isnan(p) ? 0 : p) * error;
    worst_error = fmax(worst_error, error);
  }

  // Joins a logit that is no key's.
  void add(Bounded logit) {
    raise_max(logit.value);
    add(unnormalized_p(logit.value, row_max), p_error(logit));
  }

  // The relative error of `row_sum`.
  double mean_error() const {
    const Accumulation sum = Accumulation::tree(keys + 1);
    return (row_sum > 0 ? sum_error / row_sum : sum_error) + sum.of_terms + sum.of_result;
  }

  Bounded log_sum_exp(bool base2) const {
    const double unit = base2 ? log2_e : 1;
    const double value = (row_max + log(row_sum)) * unit;
    return in_f32(value, log1p(mean_error()) * unit, 0,
                  log_absolute_error(value) + log_absolute_error(row_max));
  }

  Bounded largest_probability() const {
    if (keys == 0 || row_sum == 0) return {0, 0};
    const double value = unnormalized_p(key_max, row_max) / row_sum;
    const double relative = (1 + worst_error) * (1 + mean_error()) - 1;
    return in_f32(value, isnan(value) ? 0 : value * relative, reciprocal_relative_error);
  }
};

// What the GEMM P V loses, where P is first rounded.
struct PvBounds {
  double roundoff;   // of a P
  double underflow;  // the absolute error of a P too small for the format, when the largest is 1
  Accumulation accumulation;
  double deviations;  // independent_deviations, and more where keys repeat

  // `repeats` is the most times that one key occurs: its errors are the same each time.
  static PvBounds of(const Format& p_format, int keys, int repeats) {
    // In FP8, the largest P is put near the top of the range.
    const double largest = p_format.bits == 8 ? 256 : 1;
    return {p_format.roundoff(), fmax(p_format.spacing(0) / 2 / largest, f32_smallest_normal),
            Accumulation::of_products(keys, p_format), independent_deviations * sqrt(1.0 * repeats)};
  }

  // P's errors are independent of V, so they add in squares. What they have in common scales the whole
  // result.
  Bounded normalize(const Sum& sum, const Softmax& softmax, double largest_value) const {
    if (softmax.keys == 0 || softmax.row_sum == 0) return {0, 0};
    const double value = sum.value / softmax.row_sum;
    const double total = isnan(softmax.row_sum) ? 1 : softmax.row_sum;
    const double root_keys = sqrt(1.0 * softmax.keys);
    const double independent = sqrt(1.0 * sum.from_left) + underflow * largest_value * root_keys;
    const double carried = (sum.from_right + fmin(root_keys, deviations) * independent) / total;
    const double common = roundoff + softmax.keys * underflow / total + softmax.mean_error();
    return in_f32(value, carried * (1 + softmax.mean_error()),
                  common + accumulation.of_result + reciprocal_relative_error);
  }
};

}  // namespace kiln::reference
