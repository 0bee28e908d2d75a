// A call of a user's device function. Nothing is known of it but its values, so its bound comes from those.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

constexpr int most_operands = 8;

// `function` takes an array of most_operands floats. Its value is taken at the operands' values, and at each
// corner of their ranges. Every range is widened by a few roundings, which stands for cancellation inside the
// function, and the spread is doubled for one that curves between the corners.
template <class Function>
Bounded sampled(Function function, const Bounded* operands, int count) {
  Bounded result{};
  KILN_ROLLED
  for (int corner = -1; corner < (1 << count); ++corner) {
    float at[most_operands] = {};
    for (int i = 0; i < count; ++i) {
      const Bounded x = operands[i];
      if (!x.determined()) return {x.value, infinity()};
      const double reach = corner < 0 || isinf(x.value) ? 0 : x.error + 4 * f32_roundoff * fabs(x.value);
      at[i] = static_cast<float>(x.value + ((corner >> i & 1) != 0 ? reach : -reach));
    }
    const double moved = function(at);
    if (corner < 0) result.value = moved;
    if (isnan(moved) != isnan(result.value)) return {result.value, infinity()};
    if (!isnan(moved) && moved != result.value) result.error = fmax(result.error, fabs(moved - result.value));
  }
  return in_f32(result.value, 2 * result.error, 8 * f32_roundoff);
}

// The source of each kernel defines it.
float user_function(const float (&operands)[most_operands]);

// Operands arrive broadcast to the shape of the result, which is dense.
struct Call {
  static constexpr const char* name = "Call";

  int count;
  Array operands[most_operands];
  Array result;

  void operator()(i64 index) const {
    Bounded values[most_operands];
    for (int i = 0; i < count; ++i) values[i] = operands[i][index];
    result.store(index, sampled([](const auto& at) { return user_function(at); }, values, count));
  }
};

}  // namespace kiln::reference
