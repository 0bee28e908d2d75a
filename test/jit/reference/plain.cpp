// A model of tensor cores, and of masks.
#include "test/jit/reference/plain.h"

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

double truncate(double number, double largest, int fraction_bits) {
  if (largest == 0) return 0;
  const double unit = std::ldexp(1.0, std::ilogb(largest) - fraction_bits);
  return std::trunc(number / unit) * unit;
}

}  // namespace

float round_to(DType dtype, double number) {
  return static_cast<float>(reference::format_of(dtype).round(number));
}

float plain_dot(DType operands, std::span<const float> a, std::span<const float> b) {
  float sum = 0;
  if (operands == DType::f32) {
    for (std::size_t i = 0; i < a.size(); ++i) sum = std::fma(a[i], b[i], sum);
    return sum;
  }
  const bool fp8 = dtype_bits(operands) == 8;
  // The widths of the narrowest hardware: Ampere's for 16 bits, Hopper's for 8.
  const std::size_t step = fp8 ? 32 : 8;
  const int aligned_bits = fp8 ? 13 : 24, kept_bits = fp8 ? 13 : 23;
  for (std::size_t first = 0; first < a.size(); first += step) {
    const std::size_t end = std::min(first + step, a.size());
    double largest = std::abs(sum);
    for (std::size_t i = first; i < end; ++i) largest = std::max(largest, std::abs(1.0 * a[i] * b[i]));
    double total = truncate(sum, largest, aligned_bits);
    for (std::size_t i = first; i < end; ++i) total += truncate(1.0 * a[i] * b[i], largest, aligned_bits);
    sum = static_cast<float>(truncate(total, std::abs(total), kept_bits));
  }
  return sum;
}

KeyRange visible_keys(const AttentionOptions& options, int query, int queries, int keys) {
  const int diagonal = query + (options.causal == Causal::top_left ? 0 : keys - queries);
  const std::int64_t right = options.causal == Causal::none ? options.window_right : 0;
  return {options.window_left < 0 ? 0 : std::max<int>(0, diagonal - options.window_left),
          right < 0 ? keys : std::min<int>(keys, diagonal + right + 1)};
}

void check_close(const Numbers& actual, const Numbers& expected) {
  const auto close = [](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) < 1e-11 * (1 + std::abs(b));
  };
  REQUIRE(actual.size() == expected.size());
  const std::size_t i =
      std::mismatch(actual.begin(), actual.end(), expected.begin(), close).first - actual.begin();
  CHECK_MESSAGE(i == actual.size(), "element ", i, " is ", actual[i], ", not ", expected[i]);
}

}  // namespace kiln
