// One query's running softmax, and the bounds on what attention derives from it.
#pragma once

#include "jit/reference/device/matmul.cuh"

namespace kiln::reference {

constexpr double log2_e = 1.4426950408889634;
// How many times the root of their squares independent errors may add up to.
constexpr double independent_deviations = 4;

// exp(logit - max), where a logit of -inf weighs nothing even if it is the maximum.
inline double weight_of(double logit, double max) { return logit == -infinity() ? 0 : exp(logit - max); }

// The relative error of a logit's weight. Kernels take two exponentials: of the logit, and of a rescaling.
inline double weight_error(Bounded logit) {
  if (isinf(logit.value)) return logit.error;
  return expm1(logit.error) + (isnan(logit.value) ? 0 : 2 * exp_relative_error(logit.value));
}

// Weights are relative to `max`.
struct Softmax {
  double max;          // of all logits, the sink included
  double key_max;      // of the keys' logits
  double total;        // of the weights
  double total_error;  // of each weight times its relative error
  double worst_error;  // the largest relative error of a weight
  double rescale;      // what the last raise_max() did to the weights before it
  int keys;            // visible so far

  static Softmax empty() { return {-infinity(), -infinity(), 0, 0, 0, 1, 0}; }

  void raise_max(double logit) {
    const double raised = fmax(max, logit);
    rescale = weight_of(max, raised);
    max = raised;
    total *= rescale;
    total_error *= rescale;
  }

  void add(double weight, double error) {
    total += weight;
    total_error += (isnan(weight) ? 0 : weight) * error;
    worst_error = fmax(worst_error, error);
  }

  // Joins a logit that is no key's.
  void add(Bounded logit) {
    raise_max(logit.value);
    add(weight_of(logit.value, max), weight_error(logit));
  }

  // The relative error of `total`.
  double mean_error() const {
    const Accumulation sum = Accumulation::tree(keys + 1);
    return (total > 0 ? total_error / total : total_error) + sum.of_terms + sum.of_result;
  }

  Bounded log_sum_exp(bool base2) const {
    const double unit = base2 ? log2_e : 1;
    const double value = (max + log(total)) * unit;
    return in_f32(value, log1p(mean_error()) * unit, 0, log_absolute_error(value) + log_absolute_error(max));
  }

  Bounded largest_probability() const {
    if (keys == 0 || total == 0) return {0, 0};
    const double value = weight_of(key_max, max) / total;
    const double relative = (1 + worst_error) * (1 + mean_error()) - 1;
    return in_f32(value, isnan(value) ? 0 : value * relative, reciprocal_relative_error);
  }
};

// What the GEMM P V loses, where P is first rounded.
struct WeightedSum {
  double roundoff;   // of a weight
  double underflow;  // the absolute error of a weight too small for the format, when the largest is 1
  Accumulation accumulation;
  double deviations;  // independent_deviations, and more where keys repeat

  // `repeats` is the most times that one key occurs: its errors are the same each time.
  static WeightedSum of(const Format& weights, int keys, int repeats) {
    // In FP8, the largest weight is put near the top of the range.
    const double largest = weights.bits == 8 ? 256 : 1;
    return {weights.roundoff(), fmax(weights.spacing(0) / 2 / largest, f32_smallest_normal),
            Accumulation::of_products(keys, weights), independent_deviations * sqrt(1.0 * repeats)};
  }

  // The weights' errors are independent of V, so they add in squares. What they have in common scales the
  // whole result.
  Bounded normalize(const Sum& sum, const Softmax& softmax, double largest_value) const {
    if (softmax.keys == 0 || softmax.total == 0) return {0, 0};
    const double value = sum.value / softmax.total;
    const double total = isnan(softmax.total) ? 1 : softmax.total;
    const double root_keys = sqrt(1.0 * softmax.keys);
    const double independent = sqrt(1.0 * sum.from_left) + underflow * largest_value * root_keys;
    const double carried = (sum.from_right + fmin(root_keys, deviations) * independent) / total;
    const double common = roundoff + softmax.keys * underflow / total + softmax.mean_error();
    return in_f32(value, carried * (1 + softmax.mean_error()),
                  common + accumulation.of_result + reciprocal_relative_error);
  }
};

}  // namespace kiln::reference
