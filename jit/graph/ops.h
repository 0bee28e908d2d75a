// The ops of a graph, as data. Each has its definition and its shape rule in its family's file in ops/.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/graph.h"

namespace kiln {

// `max`, `min` and `relu` pass a NaN on, as PyTorch does. `gelu` is the exact (erf) form.
enum class PointwiseKind {
  // Two operands.
  add,
  sub,
  mul,
  div,
  floor_div,
  max,
  min,
  eq,
  ne,
  lt,
  le,
  gt,
  ge,
  logical_and,
  logical_or,
  // Three operands.
  select,
  // One operand.
  relu,
  gelu,
  gelu_tanh,
  silu,
  sigmoid,
  tanh,
  exp,
  log,
  sqrt,
  rsqrt,
  abs,
  neg,
  sin,
  cos,
  floor,
  logical_not,
  identity,
};

// The kind of kernel that computes an op. Pointwise ops fuse into the kernels of the others, their anchors.
// No op has the kind `row`: it is that of a group of pointwise ops and reductions over the last axis.
enum class FusionKind { pointwise, matmul, reduce, attention, attention_backward, merge, quantize, row };

// A number, already rounded to f32. No inputs; its shape is [].
struct ConstantOp {
  static constexpr auto fusion = FusionKind::pointwise;
  float number;
  int remainder = 0;  // what rounding took from an i32. Only the building of integer ops reads it
};

// No inputs. Each element is its own index along `axis`, which counts from 0.
struct IotaOp {
  static constexpr auto fusion = FusionKind::pointwise;
  int axis;
};

// The arguments of attention's score and mask functions. No inputs; their shape is [].
struct ScoreOp {
  static constexpr auto fusion = FusionKind::pointwise;
};
struct ScoreIndexOp {
  static constexpr auto fusion = FusionKind::pointwise;
  ScoreIndex axis;
};

struct PointwiseOp {
  static constexpr auto fusion = FusionKind::pointwise;
  PointwiseKind kind;
};

// How a pointwise op takes integers.
enum class IntegerRule {
  none,      // as floats
  keeps,     // integers give an integer
  only,      // likewise, and it takes nothing else
  selects,   // likewise, whatever its first operand is
  rounds,    // it gives an integer, from its operand in f32
  compares,  // it gives 0 or 1, and compares two integers exactly
  tests,     // it gives 0 or 1, by whether its operands are 0
};

struct PointwiseTraits {
  PointwiseKind kind;
  std::string_view name;  // in graph files, and in tile/pointwise_ops.cuh unless C++ reserves it
  std::size_t operands = 1;
  IntegerRule integers = IntegerRule::none;
};

const PointwiseTraits& traits_of(PointwiseKind kind);

// Rounds to `dtype`, to nearest even. FP8 saturates at its largest finite value.
struct CastOp {
  static constexpr auto fusion = FusionKind::pointwise;
  DType dtype;
};

// Views move no data: whichever kernel reads one finds the elements where they are. The first three are
// strided, and so serve any operand. Axes count from 0.
struct ReshapeOp {
  static constexpr auto fusion = FusionKind::pointwise;
};
struct TransposeOp {
  static constexpr auto fusion = FusionKind::pointwise;
  std::vector<int> axes;  // axis i of the result is axis axes[i] of the input
};
struct SliceOp {
  static constexpr auto fusion = FusionKind::pointwise;
  int axis;
  std::int64_t start, stop, step;  // 0 <= start <= stop <= the extent
};
struct ConcatOp {
  static constexpr auto fusion = FusionKind::pointwise;
  int axis;
};
// Inputs data and indices, whose axes take the place of `axis`.
struct GatherOp {
  static constexpr auto fusion = FusionKind::pointwise;
  int axis;
};
// Inputs data, indices and updates, which replace what a gather would read. Its result overwrites the data.
struct ScatterOp {
  static constexpr auto fusion = FusionKind::pointwise;
  int axis;
};

// [..., m, k] x [..., k, n]; the leading axes broadcast. Both operands are read as `operand_dtype`: an
// operand that is a declared input has that dtype, and a computed one is rounded to it. A dequantized operand
// is not rounded; where both are, `operand_dtype` is FP8 if both hold FP8, and else bf16.
struct MatmulOp {
  static constexpr auto fusion = FusionKind::matmul;
  DType operand_dtype;
  Precision precision = Precision::f32;  // f32 unless `operand_dtype` is
};

// As Graph::grouped_matmul describes it. Kernels make offsets safe: each is raised to the one before it, or
// to 0, and lowered to the extent that they divide. Counts are clamped likewise.
struct GroupedMatmulOp {
  static constexpr auto fusion = FusionKind::matmul;
  // Positions in Node::inputs, which always has them all; an absent bias is no_value.
  enum Input { a, b, offsets, bias, input_count };
  enum class Form { packed_rows, masked_rows, packed_k };

  DType operand_dtype;  // as in MatmulOp
  Form form;
};

// Inputs data and scales. `block` has an entry for each axis of the data, and 0 where one scale serves the
// whole axis. The scales align with the data's last axes, and have ceil(extent / block) on each, or 1.
//
// Swizzled scales belong to a matrix with blocks along one of its last two axes, and 1 as the other block
// extent. They are [..., ceil(lines / 128), ceil(blocks / 4), 512], and block b of line r is at [r / 128, b /
// 4, r % 32 * 16 + r % 128 / 32 * 4 + b % 4].
struct DequantizeOp {
  static constexpr auto fusion = FusionKind::pointwise;
  std::vector<std::int64_t> block;
  ScaleLayout layout;
};

// Outputs data and scales, whose values are exact in `dtype` and `scale_dtype`. `block` is as in
// DequantizeOp. A scale is its block's amax over the largest finite `dtype`, never 0, and rounded up if it is
// e8m0.
struct QuantizeOp {
  static constexpr auto fusion = FusionKind::quantize;
  enum Output { data, scales };

  std::vector<std::int64_t> block;
  DType dtype;
  DType scale_dtype;
};

// Pointwise, on as many operands as the node has.
struct CallOp {
  static constexpr auto fusion = FusionKind::pointwise;
  DeviceFunction function;
};

// `axes` is ascending and explicit, and the result drops them or keeps them with extent 1. Over no elements,
// `max` is -inf, `min` is inf, `mean` is NaN and the others are 0.
struct ReduceOp {
  static constexpr auto fusion = FusionKind::reduce;
  Reduction kind;
  std::vector<int> axes;
  bool keepdims = false;
};

// Key j is visible to query i if d - window_left <= j <= d + window_right, where -1 is unbounded and the
// diagonal d is i (top left) or i + keys - queries (bottom right), per sequence. A causal mask is
// window_right == 0.
struct AttentionOp {
  static constexpr auto fusion = FusionKind::attention;
  // Positions in Node::inputs and Node::outputs, which always have them all; an absent one is no_value.
  // Stored keys depend on the positions, so a new input goes last.
  enum Input {
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_kv,
    seqlens_kv,
    page_table,
    sinks,
    q_scale,
    k_scale,
    v_scale,
    // These three are the backward pass's alone.
    saved_o,
    d_o,
    saved_lse,
    seqlens_q,
    kv_starts,
    qv,
    seed,
    // These four are evaluated for each score.
    bias,
    score_function,
    mask,
    mask_function,
    input_count
  };
  enum Output { o, lse, probability_amax, output_count };

  DType operand_dtype;  // as in MatmulOp. k and v may be inputs of e4m3 under 16-bit queries
  bool bottom_right;
  std::int64_t window_left;
  std::int64_t window_right;
  float scale;
  float softcap;  // 0: none
  bool lse_base2;
  float dropout;
};

// An input that is given by name: in graph files, and in AttentionOptions.
struct AttentionSideInput {
  AttentionOp::Input position;
  std::string_view name;
  std::optional<Value> AttentionOptions::*option;
};

#define KILN_SIDE_INPUT(name) \
  { AttentionOp::name, #name, &AttentionOptions::name }
inline constexpr AttentionSideInput attention_side_inputs[] = {
    KILN_SIDE_INPUT(cu_seqlens_q), KILN_SIDE_INPUT(cu_seqlens_kv),
    KILN_SIDE_INPUT(seqlens_kv),   KILN_SIDE_INPUT(page_table),
    KILN_SIDE_INPUT(sinks),        KILN_SIDE_INPUT(q_scale),
    KILN_SIDE_INPUT(k_scale),      KILN_SIDE_INPUT(v_scale),
    KILN_SIDE_INPUT(seqlens_q),    KILN_SIDE_INPUT(kv_starts),
    KILN_SIDE_INPUT(qv),           KILN_SIDE_INPUT(seed),
    KILN_SIDE_INPUT(bias),         KILN_SIDE_INPUT(score_function),
    KILN_SIDE_INPUT(mask),         KILN_SIDE_INPUT(mask_function)};
#undef KILN_SIDE_INPUT

// As graph files spell it.
std::string_view input_name(AttentionOp::Input input);

// Its inputs are those of an AttentionOp. Node::outputs has `dbias` only where AttentionGradients does.
struct AttentionBackwardOp {
  static constexpr auto fusion = FusionKind::attention_backward;
  enum Output { dq, dk, dv, dsinks, dbias };

  AttentionOp forward;
  bool deterministic;
};

// Inputs o_a, lse_a, o_b, lse_b; outputs o, lse.
struct MergeOp {
  static constexpr auto fusion = FusionKind::merge;
  bool lse_base2;
};

using Op =
    std::variant<ConstantOp, PointwiseOp, CastOp, MatmulOp, ReduceOp, AttentionOp, MergeOp, GroupedMatmulOp,
                 DequantizeOp, QuantizeOp, CallOp, AttentionBackwardOp, IotaOp, ScoreOp, ScoreIndexOp,
                 ReshapeOp, TransposeOp, SliceOp, ConcatOp, GatherOp, ScatterOp>;

inline bool is_strided_view(const Op& op) {
  return std::holds_alternative<ReshapeOp>(op) || std::holds_alternative<TransposeOp>(op) ||
         std::holds_alternative<SliceOp>(op);
}
// The axis that a gather's or a scatter's second input indexes.
inline std::optional<int> indexed_axis(const Op& op) {
  if (const auto* gather = std::get_if<GatherOp>(&op)) return gather->axis;
  const auto* scatter = std::get_if<ScatterOp>(&op);
  return scatter != nullptr ? std::optional(scatter->axis) : std::nullopt;
}
inline bool is_indexed_view(const Op& op) { return std::holds_alternative<ConcatOp>(op) || indexed_axis(op); }

// Of attention or of its backward pass; null for any other op.
inline const AttentionOp* attention_of(const Op& op) {
  const auto* backward = std::get_if<AttentionBackwardOp>(&op);
  return backward != nullptr ? &backward->forward : std::get_if<AttentionOp>(&op);
}

// An op that declares no fusion class fails to compile here.
inline FusionKind fusion_kind(const Op& op) {
  return std::visit([](const auto& each) { return each.fusion; }, op);
}

// As graph files spell it.
std::string_view op_name(const Op& op);
// With its attributes, as the problem's canonical text has it.
std::string op_text(const Op& op);

}  // namespace kiln
