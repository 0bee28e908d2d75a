// The host's side of tile/widen.cuh: what a product's operands become on their way to the tensor cores, and
// where their block scales are applied.
#pragma once

#include <string>

#include "jit/engines/engine.h"
#include "jit/engines/gemm/gemm.h"

namespace kiln {

inline constexpr Set<DType> tensor_core_dtypes{DType::f16, DType::bf16, DType::e4m3, DType::e5m2,
                                               DType::e2m1};

// Fetches run ahead of the end of the depth, and count in 32 bits.
inline constexpr std::int64_t most_depth = (1LL << 31) - (1 << 16);

// Why the group's operands cannot be read 16 bytes at a time, with one scale for each 16 of the depth.
Unsupported inspect_tensor_core_operands(const FusionGroup& fusion);

// Whether mma.sync can multiply both operands as the FP8 that they are.
bool multiplies_fp8(const Gemm& gemm, const GpuProfile& gpu);

// The 16-bit type that both operands widen to.
DType widened_dtype(const Gemm& gemm);

inline bool is_narrow(const Factor& factor) { return dtype_bits(factor.operand.dtype) < 16; }

// Oriented so that B is the weights: the graph's second operand, unless only its first is narrow.
Gemm weights_last(const Gemm& gemm);

// An operand of bytes. Its strides, and its extent along the contiguous axis, count pairs of e2m1.
Operand stored_bytes(const Operand& operand);

struct FactorFormat {
  enum class Scaling { none, elements, sums };

  FactorFormat(const Factor& factor, DType multiplied_as);

  int bits() const { return dtype_bits(stored); }

  // The members of a struct that tile/widen.cuh takes as a Side. Its Lookup of scales has `outer` rows.
  std::string render(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                     const Frame& frame, std::string_view outer) const;

  DType stored;
  DType element;
  Scaling scaling = Scaling::none;
  int block = 0;  // of the depth
};

}  // namespace kiln
