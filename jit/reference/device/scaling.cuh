// Tasks for tensors with a scale for each block.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

// One number for each block of another array, as DequantizeOp describes them.
struct BlockArray {
  Array array;  // with a leading axis for each of the other's
  i64 block[Array::max_rank];
  bool swizzled;

  // The number for the element of `data` with this row-major index.
  Bounded of(const Array& data, i64 index) const {
    i64 place = 0, line = 0, along = 0;
    KILN_ROLLED
    for (int axis = data.rank - 1; axis >= 0; --axis) {
      const i64 position = block[axis] == 0 ? 0 : index % data.shape[axis] / block[axis];
      index /= data.shape[axis];
      if (swizzled && axis >= data.rank - 2) {
        (block[axis] == 1 ? line : along) = position;
      } else {
        place += position * array.stride[axis];
      }
    }
    if (swizzled) {
      const i64* stride = array.stride + data.rank - 2;
      place += line / 128 * stride[0] + along / 4 * stride[1] +
               (line % 32 * 16 + line % 128 / 32 * 4 + along % 4) * stride[2];
    }
    return array.load(place);
  }
};

struct Dequantize {
  static constexpr const char* name = "Dequantize";

  Array data;
  BlockArray scales;
  Array result;  // dense

  void operator()(i64 index) const { result.store(index, times(data[index], scales.of(data, index))); }
};

// Widens the bounds of a dequantized operand for a kernel that rounds it, with some or all of its scales.
struct AllowRounding {
  static constexpr const char* name = "AllowRounding";

  Format format;
  bool exact_scales;  // powers of two, which leave the digits as they are
  Array x, result;

  void operator()(i64 index) const {
    Bounded element = x[index];
    if (isfinite(element.value)) {
      const double digits = exact_scales ? 0 : format.roundoff() * (fabs(element.value) + element.error);
      element.error += fmax(digits, fabs(format.round(element.value) - element.value));
    }
    result.store(index, element);
  }
};

// The largest magnitude in each run of `block` elements along one axis.
struct BlockMaximum {
  static constexpr const char* name = "BlockMaximum";

  int axis;
  i64 block;
  Array x;
  Array result;  // dense

  void operator()(i64 index) const {
    i64 rest = index, place = 0, first = 0;
    KILN_ROLLED
    for (int each = x.rank - 1; each >= 0; --each) {
      const i64 position = rest % result.shape[each];
      rest /= result.shape[each];
      if (each == axis) first = position * block;
      if (each != axis) place += position * x.stride[each];
    }
    // The maximum lies between the largest of the lower ends and the largest of the upper ones.
    double value = 0, low = 0, high = 0;
    for (i64 i = first; i < smaller(first + block, x.shape[axis]); ++i) {
      const Bounded term = x.load(place + i * x.stride[axis]);
      value = max_or_nan(value, fabs(term.value));
      low = fmax(low, fabs(term.value) - term.error);
      high = term.determined() ? fmax(high, fabs(term.value) + term.error) : infinity();
    }
    const bool is_open = isinf(high) && !isinf(low);
    result.store(index, {value, is_open           ? infinity()
                                : isfinite(value) ? fmax(value - low, high - value)
                                                  : 0});
  }
};

// Gives the data or the scales of a QuantizeOp. Both follow from a block's maximum, so where that may fall on
// either side of a power of two, their bounds cover both outcomes.
struct Quantize {
  static constexpr const char* name = "Quantize";

  Format element;
  bool exact_scales;  // e8m0
  Array x;            // absent for the scales
  BlockArray maxima;
  Array result;  // dense

  double scale_for(double amax) const {
    const double least = exact_scales ? f32_smallest_normal / 2 : f32_smallest_normal;
    const double ratio = max_or_nan(fabs(amax) / element.largest, least);
    if (!exact_scales) return ratio;
    const double below = bit_cast<double>(bit_cast<u64>(ratio) >> 52 << 52);
    return !isfinite(ratio) ? not_a_number() : below < ratio ? 2 * below : below;
  }

  void operator()(i64 index) const {
    const bool is_data = x.data != nullptr;
    const Bounded amax = is_data ? maxima.of(x, index) : maxima.array[index];
    const auto compute = [&](double largest, double value) {
      const double scale = scale_for(largest < 0 ? 0 : largest);
      return is_data ? value / scale : scale;
    };
    Bounded found = propagate(compute, amax, is_data ? x[index] : Bounded{});
    if (!exact_scales && isfinite(found.value)) {
      found.error +=
          (fabs(found.value) + found.error) * (4 * f32_roundoff + (is_data ? reciprocal_relative_error : 0));
    }
    // A scale that is not finite spoils its block, whatever the data is.
    if (is_data) found = isfinite(amax.value) ? rounded(found, element) : Bounded{found.value, infinity()};
    result.store(index, found);
  }
};

}  // namespace kiln::reference
