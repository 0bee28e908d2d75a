// The host's side of tile/widen.cuh.
#include "jit/engines/gemm/widening.h"

#include <array>
#include <bit>

#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr std::int64_t longest_block = 1 << 20;

bool is_16_bit(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

// 0 if it has no scales.
std::int64_t depth_block(const Factor& factor) {
  return factor.operand.scales.empty() ? 0 : factor.operand.scales[0].block_along(factor.depth.index);
}

bool has_scales_of(const Factor& factor, DType dtype) {
  return !factor.operand.scales.empty() && factor.operand.scales[0].operand.dtype == dtype;
}

Unsupported inspect_factor(const Factor& factor) {
  const Operand& operand = factor.operand;
  if (!tensor_core_dtypes.contains(operand.dtype))
    return fmt::format("it does not take {} operands", dtype_name(operand.dtype));
  if (factor.transposed() && operand.dtype == DType::e2m1)
    return "it needs a stride of 1 along the depth for e2m1";
  if (operand.scales.empty()) return std::nullopt;
  if (operand.scales.size() > 1) return "it takes one set of scales along an operand's depth";
  const std::int64_t block = depth_block(factor);
  if (block < 16 || block > longest_block || !std::has_single_bit(static_cast<std::uint64_t>(block)))
    return fmt::format("it needs blocks of scales whose depth is a power of two from 16 to {}",
                       longest_block);
  return std::nullopt;
}

}  // namespace

Unsupported inspect_tensor_core_operands(const FusionGroup& fusion) {
  const Gemm gemm(fusion);
  if (Unsupported reason = gemm.misaligned()) return reason;
  for (const Factor* factor : {&gemm.a, &gemm.b}) {
    if (Unsupported reason = inspect_factor(*factor)) return reason;
    // A group may start anywhere.
    if (gemm.has_form(GroupedMatmulOp::Form::packed_k) &&
        (!factor->transposed() || depth_block(*factor) != 0)) {
      return "where groups divide the depth, operands cannot be contiguous or scaled along it";
    }
  }
  if (gemm.has_form(GroupedMatmulOp::Form::packed_rows) && gemm.a.transposed())
    return "where groups divide the rows, the first operand must be contiguous along the depth";
  const DType a = gemm.a.operand.dtype;
  const DType b = gemm.b.operand.dtype;
  if (is_16_bit(a) && is_16_bit(b) && a != b) return "it does not multiply f16 by bf16";
  return std::nullopt;
}

bool multiplies_fp8(const Gemm& gemm, const GpuProfile& gpu) {
  const auto suits = [](const Factor& factor) {
    return dtype_bits(factor.operand.dtype) == 8 && !factor.transposed() && depth_block(factor) % 32 == 0;
  };
  return gpu.arch >= Arch::sm89 && suits(gemm.a) && suits(gemm.b);
}

DType widened_dtype(const Gemm& gemm) {
  for (const DType dtype : {gemm.a.operand.dtype, gemm.b.operand.dtype}) {
    if (is_16_bit(dtype)) return dtype;
  }
  // FP8 widens to f16 more cheaply, but only bf16 has the range of e8m0.
  return has_scales_of(gemm.a, DType::e8m0) || has_scales_of(gemm.b, DType::e8m0) ? DType::bf16 : DType::f16;
}

Gemm weights_last(const Gemm& gemm) {
  const bool is_second = gemm.b.depth.index == -2;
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

FactorFormat::FactorFormat(const Factor& factor, DType multiplied_as)
    : stored(factor.operand.dtype), element(multiplied_as), block(static_cast<int>(depth_block(factor))) {
  if (block == 0) return;
  // An e2m1 times an e4m3 has at most six significant bits, and lies within f16's normal range.
  const bool is_exact = has_scales_of(factor, DType::e8m0)
                            ? element == DType::bf16 && stored != element
                            : has_scales_of(factor, DType::e4m3) && stored == DType::e2m1;
  scaling = is_exact ? Scaling::elements : Scaling::sums;
}

std::string FactorFormat::render(KernelBuilder& kernel, const std::string& name, const Operand& operand,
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
