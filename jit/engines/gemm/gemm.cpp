// A matmul fusion group as its kernels see it.
#include "jit/engines/gemm/gemm.h"

#include <array>
#include <bit>
#include <utility>

#include "jit/support/format.h"

namespace kiln {
namespace {

bool is_column_major(const FusionGroup& fusion, const Frame& frame) {
  if (!fusion.stores.empty()) return fusion.stores.front().operand.stride(frame.row.index) == 1;
  return !fusion.quantizations.empty() && fusion.quantizations.front().data.stride(frame.row.index) == 1;
}

constexpr std::int64_t longest_k_block = 1 << 20;

bool is_16_bit(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

// 0 if it has no scales.
std::int64_t k_block(const GemmOperand& factor) {
  return factor.operand.scales.empty() ? 0 : factor.operand.scales[0].block_along(factor.k.index);
}

bool has_scales_of(const GemmOperand& factor, DType dtype) {
  return !factor.operand.scales.empty() && factor.operand.scales[0].operand.dtype == dtype;
}

Unsupported inspect_tensor_core_operand(const GemmOperand& factor) {
  const Operand& operand = factor.operand;
  if (factor.transposed() && operand.dtype == DType::e2m1) return "it needs a stride of 1 along k for e2m1";
  if (operand.scales.empty()) return std::nullopt;
  if (operand.scales.size() > 1) return "it takes one set of scales along an operand's k";
  const std::int64_t block = k_block(factor);
  if (block < 16 || block > longest_k_block || !std::has_single_bit(static_cast<std::uint64_t>(block)))
    return fmt::format("it needs blocks of scales whose extent along k is a power of two from 16 to {}",
                       longest_k_block);
  return std::nullopt;
}

}  // namespace

Gemm::Gemm(const FusionGroup& fusion) : grouping(fusion.grouping) {
  const Operand& left = *fusion.operands[0];
  const Operand& right = *fusion.operands[1];
  frame.row = {-2, fusion.shape.end()[-2]};
  frame.column = {-1, fusion.shape.back()};
  frame.batch = long_axes(fusion.shape);
  std::erase_if(frame.batch, [](const Axis& axis) { return axis.index >= -2; });
  if (grouping) {
    frame.batch = {{-3, grouping->count}};
  } else if (frame.row.extent == 1 && !frame.batch.empty() && right.stride(frame.batch.back().index) == 0) {
    // A batch of single rows against one matrix, as in decoding, is one GEMM of many rows.
    frame.row = frame.batch.back();
    frame.batch.pop_back();
  }
  a = {left, frame.row, {-1, left.shape.back()}};
  b = {right, frame.column, {-2, left.shape.back()}};
  const auto* op = std::get_if<MatmulOp>(&fusion.anchor->op);
  is_tf32 = op != nullptr && op->precision == Precision::tf32 && left.dtype == DType::f32 &&
            right.dtype == DType::f32;
  if (fusion.dual != nullptr) {
    b.dual = fusion.operands[2];
  } else if (!has_grouped_rows() && is_column_major(fusion, frame)) {
    *this = transposed();
  }
}

Expr Gemm::tiles(int tile_rows, int tile_columns) const {
  if (!has_form(GroupedMatmulOp::Form::packed_rows)) return frame.tiles(tile_rows, tile_columns);
  // Each offset can split a tile in two.
  return min(ceil_div(m(), tile_rows) + grouping->count + 1, m()) * ceil_div(n(), tile_columns);
}

Unsupported Gemm::misaligned() const {
  for (const GemmOperand* factor : {&a, &b}) {
    if (factor->operand.align < 16) {
      return fmt::format(
          "it needs addresses and strides that are multiples of 16 bytes, and the {} operand's alignment is "
          "{}",
          factor->ordinal(), factor->operand.align);
    }
    if (!factor->transposed() && factor->operand.stride(factor->k.index) != 1)
      return fmt::format("it needs a stride of 1 along the {} operand's rows or columns", factor->ordinal());
  }
  return std::nullopt;
}

Unsupported Gemm::misaligned_groups() const {
  if (has_form(GroupedMatmulOp::Form::packed_rows) && a.transposed())
    return "where groups divide the rows, the first operand must be contiguous along k";
  if (has_form(GroupedMatmulOp::Form::packed_k) && !(a.transposed() && b.transposed()))
    return "where groups divide k, operands cannot be contiguous along it";
  return std::nullopt;
}

Unsupported Gemm::beyond_tensor_cores() const {
  if (is_tf32 || (a.operand.dtype != DType::f32 && b.operand.dtype != DType::f32)) return std::nullopt;
  return "it takes f32 operands only as a pair, in a matmul whose precision is tf32";
}

Unsupported Gemm::beyond_tma() const {
  constexpr int most_batch_axes = 3;  // a tensor map has five axes
  if (frame.batch.size() > most_batch_axes)
    return fmt::format("TMA takes at most {} batch axes", most_batch_axes);
  if (k() == 0) return "k is 0";
  return misaligned();
}

Gemm Gemm::transposed() const {
  Gemm other = *this;
  std::swap(other.frame.row, other.frame.column);
  std::swap(other.a, other.b);
  return other;
}

Unsupported inspect_tensor_core_operands(const FusionGroup& fusion) {
  const Gemm gemm(fusion);
  if (Unsupported reason = gemm.beyond_tensor_cores()) return reason;
  if (Unsupported reason = gemm.misaligned()) return reason;
  if (Unsupported reason = gemm.misaligned_groups()) return reason;
  for (const GemmOperand* factor : {&gemm.a, &gemm.b}) {
    if (Unsupported reason = inspect_tensor_core_operand(*factor)) return reason;
    if (gemm.has_form(GroupedMatmulOp::Form::packed_k) && k_block(*factor) != 0)
      return "where groups divide k, operands cannot be scaled along it";
  }
  const DType a = gemm.a.operand.dtype;
  const DType b = gemm.b.operand.dtype;
  if (is_16_bit(a) && is_16_bit(b) && a != b) return "it does not multiply f16 by bf16";
  return std::nullopt;
}

bool multiplies_fp8(const Gemm& gemm, const GpuProfile& gpu) {
  const auto suits = [](const GemmOperand& factor) {
    return dtype_bits(factor.operand.dtype) == 8 && !factor.transposed() && k_block(factor) % 32 == 0;
  };
  return gpu.has(Feature::fp8_mma) && suits(gemm.a) && suits(gemm.b);
}

DType widened_dtype(const Gemm& gemm) {
  if (gemm.is_tf32) return DType::f32;
  for (const DType dtype : {gemm.a.operand.dtype, gemm.b.operand.dtype}) {
    if (is_16_bit(dtype)) return dtype;
  }
  // FP8 widens to f16 more cheaply, but only bf16 has the range of e8m0.
  return has_scales_of(gemm.a, DType::e8m0) || has_scales_of(gemm.b, DType::e8m0) ? DType::bf16 : DType::f16;
}

Gemm weights_last(const Gemm& gemm) {
  const bool is_second = gemm.b.k.index == -2;
  const bool is_weights = is_narrow(gemm.b) && (is_second || !is_narrow(gemm.a));
  return is_weights ? gemm : gemm.transposed();
}

Operand stored_bytes(const Operand& operand) {
  Operand bytes = operand;
  bytes.scales.clear();
  if (operand.dtype != DType::e2m1) return bytes;
  bytes.dtype = DType::e4m3;
  for (std::size_t axis = 0; axis < bytes.strides.size(); ++axis) {
    Expr& halved = bytes.strides[axis] == 1 ? bytes.shape[axis] : bytes.strides[axis];
    halved = ceil_div(halved, 2);
  }
  return bytes;
}

OperandFormat::OperandFormat(const GemmOperand& factor, DType multiplied_as)
    : stored(factor.operand.dtype), element(multiplied_as), block(static_cast<int>(k_block(factor))) {
  if (block == 0) return;
  // An e2m1 times an e4m3 has at most six significant bits, and lies within f16's normal range.
  const bool is_exact = has_scales_of(factor, DType::e8m0)
                            ? element == DType::bf16 && stored != element
                            : has_scales_of(factor, DType::e4m3) && stored == DType::e2m1;
  scaling = is_exact ? Scaling::elements : Scaling::sums;
}

std::string OperandFormat::render(KernelBuilder& kernel, const std::string& name, const Operand& operand,
                                  const Frame& frame, std::string_view outer) const {
  std::string members = fmt::format(
      "  using Stored = {};\n  using Element = {};\n"
      "  static constexpr auto scaling = Scaling::{};\n  static constexpr int block = {};\n",
      dtype_name(stored), dtype_name(element),
      std::array{"none", "elements", "sums"}[static_cast<int>(scaling)], block);
  if (scaling == Scaling::none) return members;
  const Scales& scales = operand.scales[0];
  return members +
         fmt::format(
             "  using Scale = {};\n"
             "  static auto scales(const Params& params, const Position<{}>& at) {{\n    return {};\n  }}\n",
             dtype_name(scales.operand.dtype), frame.batch.size(),
             render_scales(kernel, name + "_scales", scales, frame, outer, "params.k"));
}

}  // namespace kiln
