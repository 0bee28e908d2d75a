// A matmul fusion group as its kernels see it: how it is oriented, what its operands become on their way to
// the tensor cores, and where their block scales are applied.
#pragma once

#include <string>

#include "jit/codegen/frame.h"
#include "jit/engines/engine.h"

namespace kiln {

// One operand: `outer` is the result's rows for A and its columns for B.
struct GemmOperand {
  Operand operand;
  Axis outer;
  Axis k;
  std::optional<Operand> dual = {};  // of the same shape and layout

  int duals() const { return dual ? 2 : 1; }
  // K is not its contiguous axis: it is MN-major.
  bool transposed() const { return operand.stride(outer.index) == 1; }
  // Its place in the graph's op, whichever way the GEMM is oriented.
  const char* ordinal() const { return k.index == -1 ? "first" : "second"; }
};

// Oriented so that the first output's contiguous axis is the frame's column: a column-major result is
// computed as the row-major transposed GEMM. A dual GEMM stays as it is, with both weights in B, and so
// do those whose rows are grouped. The group is the one batch axis of a grouped GEMM.
struct Gemm {
  explicit Gemm(const FusionGroup& fusion);

  // B^T A^T.
  Gemm transposed() const;

  const Expr& m() const { return frame.row.extent; }
  const Expr& n() const { return frame.column.extent; }
  const Expr& k() const { return a.k.extent; }

  // With groups, at most so many.
  Expr tiles(int tile_rows, int tile_columns) const;
  bool has_form(GroupedMatmulOp::Form form) const { return grouping && grouping->form == form; }
  bool has_grouped_rows() const { return grouping && !has_form(GroupedMatmulOp::Form::packed_k); }
  bool has_block_scales() const { return !a.operand.scales.empty() || !b.operand.scales.empty(); }

  // Why an operand cannot be moved 16 bytes at a time.
  Unsupported misaligned() const;
  // The same from the start of each group, which may be any row or any place in K.
  Unsupported misaligned_groups() const;
  Unsupported beyond_tensor_cores() const;
  // Why TMA cannot load the operands.
  Unsupported beyond_tma() const;

  Frame frame;
  GemmOperand a;
  GemmOperand b;
  std::optional<Grouping> grouping;
  bool is_tf32 = false;  // both operands are plain f32, and tensor cores may truncate them
};

inline constexpr Set<DType> tensor_core_dtypes{DType::f16, DType::bf16, DType::e4m3, DType::e5m2,
                                               DType::e2m1};

// Loads run past the end of K, and count in 32 bits.
inline constexpr std::int64_t most_k = (1LL << 31) - (1 << 16);

// Why the group's operands cannot be read 16 bytes at a time, with one scale for each 16 of K.
Unsupported inspect_tensor_core_operands(const FusionGroup& fusion);

// Whether mma.sync can multiply both operands as the FP8 that they are.
bool multiplies_fp8(const Gemm& gemm, const GpuProfile& gpu);

// The 16-bit type that both operands widen to; or f32, for TF32.
DType widened_dtype(const Gemm& gemm);

inline bool is_narrow(const GemmOperand& factor) { return dtype_bits(factor.operand.dtype) < 16; }

// Oriented so that B is the weights: the graph's second operand, unless only its first is narrow.
Gemm weights_last(const Gemm& gemm);

// An operand of bytes. Its strides, and its extent along the contiguous axis, count pairs of e2m1.
Operand stored_bytes(const Operand& operand);

struct OperandFormat {
  enum class Scaling { none, elements, sums };

  OperandFormat(const GemmOperand& factor, DType multiplied_as);

  int bits() const { return dtype_bits(stored); }

  // The members of a struct that tile/widen.cuh takes as a Side. Its Lookup of scales has `outer` rows.
  std::string render(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                     const Frame& frame, std::string_view outer) const;

  DType stored;
  DType element;
  Scaling scaling = Scaling::none;
  int block = 0;  // of K
};

}  // namespace kiln
