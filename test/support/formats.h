// The formats of operands that tests of scaled GEMMs use.
#pragma once

#include "test/support/scaled_gemms.h"

namespace kiln::test::formats {

inline constexpr FactorSpec half{DType::f16};
inline constexpr FactorSpec fp8{DType::e4m3, ScaleSpec{1, 0}};
inline constexpr FactorSpec wide_fp8{DType::e5m2, ScaleSpec{0, 0}};
inline constexpr FactorSpec fp8_rows{DType::e4m3, ScaleSpec{1, 128}};
inline constexpr FactorSpec fp8_blocks{DType::e4m3, ScaleSpec{128, 128}};
inline constexpr FactorSpec mxfp8{DType::e4m3, ScaleSpec{1, 32, DType::e8m0}};
inline constexpr FactorSpec mxfp4{DType::e2m1, ScaleSpec{1, 32, DType::e8m0}};
inline constexpr FactorSpec nvfp4{DType::e2m1, ScaleSpec{1, 16, DType::e4m3}};

constexpr FactorSpec swizzled(FactorSpec factor) {
  factor.scales->layout = ScaleLayout::swizzled;
  return factor;
}

constexpr FactorSpec outer_major(FactorSpec factor) {
  factor.scales->outer_major = true;
  return factor;
}

constexpr FactorSpec transposed(FactorSpec factor) {
  factor.transposed = true;
  return factor;
}

}  // namespace kiln::test::formats
