// An attention group as its kernels see it, and the parameters that every attention kernel declares.
#include "jit/engines/attention/attention.h"
#include <algorithm>
#include <numbers>
#include <numeric>
#include "jit/codegen/reduce_step.h"
#include "jit/engines/attention/merge.h"
#include "jit/support/format.h"
#include "kernel_src/tile/mask.cuh"

namespace kiln {
namespace {

// Validation has made sure that heads, head sizes and pages are fixed.
int fixed(const Operand& operand, int axis) {
  return static_cast<int>(operand.shape.end()[axis].as_constant().value());
}

const AttentionOp& forward_of(const Op& op) {
  const auto* backward = std::get_if<AttentionBackwardOp>(&op);
  return backward != nullptr ? backward->forward : std::get<AttentionOp>(op);
}

}  // namespace

Attention::Attention(const FusionGroup& source) : fusion(source), op(forward_of(source.anchor->op)) {
  const Operand& q = *input(AttentionOp::q);
  const Operand& k = *input(AttentionOp::k);
  heads = fixed(q, -2);
  heads_per_key_head = heads / fixed(k, -2);
  head_size = fixed(q, -1);
  value_size = fixed(*input(AttentionOp::v), -1);
  sequences =
      has(AttentionOp::cu_seqlens_q) ? max(input(AttentionOp::cu_seqlens_q)->shape[0] + -1, 0) : q.shape[0];
  queries = q.shape.end()[-3];
  keys = k.shape.end()[-3];
  if (has(AttentionOp::page_table)) {
    page_size = fixed(k, -3);
    // An empty pool holds no key, whatever the table says.
    keys = input(AttentionOp::page_table)->shape[1] * page_size * min(k.shape[0], 1);
  }
}

Expr Attention::batch_heads(int heads_together) const {
  // With no sequence there is nothing to do.
  return (has(AttentionOp::cu_seqlens_q) ? min(sequences, 1) : sequences) * (heads / heads_together);
}

Expr Attention::tiles(const Expr& tokens, int tile_tokens) const {
  const Expr full = ceil_div(tokens, tile_tokens);
  // Each packed sequence may end within a tile.
  return has(AttentionOp::cu_seqlens_q) ? (full + sequences) * min(tokens, 1) : full;
}

Frame Attention::frame_of(const Operand& operand) {
  const Shape& shape = operand.shape;
  return {{shape.size() == 4 ? Axis{-4, shape[0]} : Axis{}, {-2, shape.end()[-2]}},
          {-3, shape.end()[-3]},
          {-1, shape.back()}};
}

namespace {

using In = AttentionOp::Input;

void declare_sequences(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention) {
  // `entries` is how many more than one for each sequence the tensor has.
  const auto declare = [&](In which, std::string_view name, int entries) {
    const Operand* operand = attention.input(which);
    if (operand == nullptr) return false;
    kernel.address(name, operand->dtype, operand->location);
    if (operand->shape[0] != attention.sequences + entries && which != In::cu_seqlens_q) {
      plan.limit(fmt::format("the number of sequences in {}, less the number in q,", name),
                 operand->shape[0] + attention.sequences * -1 + -entries, 0, 0);
    }
    return true;
  };
  kernel.flag("packed_queries", declare(In::cu_seqlens_q, "cu_seqlens_q", 1));
  kernel.flag("packed_keys", declare(In::cu_seqlens_kv, "cu_seqlens_kv", 1));
  kernel.flag("used_keys", declare(In::seqlens_kv, "seqlens_kv", 0));
  if (declare(In::page_table, "page_table", 0))
    kernel.stride("page_table_stride", attention.input(In::page_table)->strides[0]);
  kernel.constant("page_size", attention.page_size);
  kernel.size("sequences", attention.sequences);
  kernel.size("queries", attention.queries);
  kernel.size("keys", attention.keys);
  limit_lengths(plan, attention);
}

// Declares the function `name`, from a RowIndex to its address. The axes count from the operand's end.
void declare_rows(KernelBuilder& kernel, const std::string& name, const Operand* operand, bool has_splits,
                  int token_axis, int head_axis) {
  kernel.flag("has_" + name, operand != nullptr);
  if (operand == nullptr) return;
  const int batch_axis = std::min(token_axis, head_axis) - 1;
  std::string address = kernel.address(name, operand->dtype, operand->location);
  const auto step = [&](std::string_view index, const Expr& stride) {
    address += fmt::format(" +\n         at.{} * {}", index,
                           kernel.stride(fmt::format("{}_{}_stride", name, index), stride));
  };
  if (has_splits) step("split", operand->strides[0]);
  // In a packed tensor the batch index is always 0.
  step("batch", operand->stride(batch_axis));
  step("token", operand->stride(token_axis));
  step("head", operand->stride(head_axis));
  kernel.member(fmt::format("static auto* {}(const Params& params, const RowIndex& at) {{\n  return {};\n}}",
                            name, address));
}

}  // namespace

void declare_scores(KernelBuilder& kernel, const Attention& attention) {
  const AttentionOp& op = attention.op;
  const auto bound = [](std::int64_t window) {
    return window < 0 ? longest_sequence : std::min<std::int64_t>(window, longest_sequence);
  };
  kernel.flag("has_window", op.window_left >= 0);
  kernel.size("window_left", bound(op.window_left));
  kernel.size("window_right", bound(op.window_right));
  kernel.size("bottom_right", op.bottom_right ? 1 : 0);

  kernel.flag("has_softcap", op.softcap != 0);
  if (op.softcap != 0) {
    kernel.scalar("softcap", op.softcap);
    kernel.scalar("inverse_softcap", 1 / op.softcap);
  }
  kernel.flag("has_sinks", attention.has(In::sinks));
  if (const Operand* sinks = attention.input(In::sinks))
    kernel.address("sinks", sinks->dtype, sinks->location);

  const auto times = [&](In which, std::string_view name) {
    const Operand* scale = attention.input(which);
    return scale == nullptr ? std::string() : " * *" + kernel.address(name, DType::f32, scale->location);
  };
  std::string scale = kernel.scalar("scale", op.scale);
  scale += times(In::q_scale, "q_scale");
  scale += times(In::k_scale, "k_scale");
  // A scale of 0 would turn a masked score into NaN.
  kernel.member(fmt::format(
      "static float score_scale(const Params& params) {{ return max_or_nan({}, 1e-30f); }}", scale));
  kernel.member(fmt::format("static float value_scale(const Params& params) {{ return 1.0f{}; }}",
                            times(In::v_scale, "v_scale")));
}

Shape with_splits(Shape shape, int splits) {
  shape.insert(shape.begin(), splits);
  return shape;
}

Unsupported misaligned_rows(List<std::pair<const char*, const Operand*>> tensors) {
  for (const auto& [name, operand] : tensors) {
    if (operand == nullptr) continue;
    if (operand->stride(-1) != 1) return fmt::format("{} must have a stride of 1 along the head size", name);
    if (operand->align < 16) {
      return fmt::format(
          "the address and the batch, token and head strides of {} must be multiples of 16 bytes, but its "
          "alignment is {}",
          name, operand->align);
    }
  }
  return std::nullopt;
}

Unsupported resolve_tiling(const Attention& attention, int tile_m, int split_kv, int& pack_gqa) {
  const FusionGroup& fusion = attention.fusion;
  const int sharing = attention.heads_per_key_head;
  if (pack_gqa == derived) pack_gqa = std::gcd(sharing, tile_m);
  if (sharing % pack_gqa != 0 || pack_gqa > tile_m) {
    return fmt::format("pack must divide the {} query heads of a KV head, and be at most m", sharing);
  }
  if (split_kv > 1 &&
      (!fusion.reductions.empty() || fusion.destination(AttentionOp::probability_amax) != nullptr)) {
    return "keys cannot be split where an amax is wanted";
  }
  return std::nullopt;
}

void declare_heads(KernelBuilder& kernel, const std::string& name, const Operand* operand, bool has_splits) {
  declare_rows(kernel, name, operand, has_splits, -3, -2);
  if (operand == nullptr) return;
  kernel.stride(name + "_column_stride", operand->stride(-1));
  kernel.constant(name + "_vector",
                  operand->stride(-1) == 1 ? std::min(operand->align, 16) / operand->element_bytes() : 1);
}

void declare_operands(KernelBuilder& kernel, const Attention& attention) {
  for (const auto& [name, which] : {std::pair("q", In::q), {"k", In::k}, {"v", In::v}})
    declare_heads(kernel, name, attention.input(which));
}

void limit_lengths(PlanBuilder& plan, const Attention& attention) {
  plan.limit("the number of queries", attention.queries, 0, longest_sequence);
  plan.limit("the number of keys", attention.keys, 0, longest_sequence);
}

void declare_attention_inputs(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                              const AttentionTiling& tiling) {
  kernel.constant("head_size", attention.head_size);
  kernel.constant("value_size", attention.value_size);
  kernel.constant("pack", tiling.pack);
  kernel.constant("tile_queries", tiling.tile_queries);
  kernel.flag("split_kv", tiling.splits > 1);
  kernel.size("heads", attention.heads);
  kernel.size("heads_per_key_head", attention.heads_per_key_head);
  kernel.size("batch_heads", attention.batch_heads(tiling.pack));
  kernel.size("tiles", attention.tiles(attention.queries, tiling.tile_queries));
  kernel.size("splits", tiling.splits);
  kernel.size("section", tiling.section);
  plan.limit("the number of tiles", tiling.count(attention));
  declare_sequences(kernel, plan, attention);
  declare_scores(kernel, attention);
}

AttentionResults::AttentionResults(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                                   int splits, const Expr& warps)
    : attention_(attention), shape_(attention.input(In::q)->shape) {
  const FusionGroup& fusion = attention.fusion;
  shape_.back() = attention.value_size;
  const Operand* o = fusion.destination(AttentionOp::o);
  const Operand* lse = fusion.destination(AttentionOp::lse);
  if (splits > 1) {
    o = &partial_o_.emplace(plan.workspace.allocate(DType::f32, with_splits(shape_, splits)));
    lse = &partial_lse_.emplace(plan.workspace.allocate(DType::f32, with_splits(lse_shape(shape_), splits)));
  }
  declare_heads(kernel, "o", o, splits > 1);
  declare_rows(kernel, "lse", lse, splits > 1, -1, -2);
  kernel.scalar("lse_unit", splits > 1 || attention.op.lse_base2 ? 1 : std::numbers::ln2_v<float>);

  const auto declare_amax = [&](const std::string& name, bool wanted, std::optional<Operand>& partials) {
    kernel.flag("has_" + name, wanted);
    if (wanted)
      kernel.address(name, DType::f32,
                     partials.emplace(plan.workspace.allocate(DType::f32, {warps})).location);
  };
  declare_amax("o_amax", !fusion.reductions.empty(), o_amax_);
  declare_amax("probability_amax", fusion.destination(AttentionOp::probability_amax) != nullptr,
               probability_amax_);
  kernel.flag("exact_row_max", probability_amax_.has_value());
}

void AttentionResults::finish(PlanBuilder& plan) const {
  const FusionGroup& fusion = attention_.fusion;
  if (partial_o_) {
    add_merge_step(plan, {shape_,
                          {{*partial_o_, *partial_lse_}},
                          true,
                          fusion.destination(AttentionOp::o),
                          fusion.destination(AttentionOp::lse),
                          attention_.op.lse_base2});
  }
  for (const FusedReduction& total : fusion.reductions)
    add_reduce_step(plan, Reduction::amax, *o_amax_, {0}, total.destination);
  if (probability_amax_) {
    add_reduce_step(plan, Reduction::amax, *probability_amax_, {0},
                    *fusion.destination(AttentionOp::probability_amax));
  }
}

}  // namespace kiln
