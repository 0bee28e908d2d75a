// An attention group as its kernels see it, and the parameters that every attention kernel declares.
#include "jit/engines/attention/attention.h"
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include "jit/codegen/reduce_step.h"
#include "jit/engines/attention/functions.h"
#include "jit/engines/attention/merge.h"
#include "jit/support/format.h"
#include "kernel_src/tile/mask.cuh"

namespace kiln {
namespace {

// Validation has made sure that heads, head sizes and pages are fixed.
int fixed(const Operand& operand, int axis) {
  return static_cast<int>(operand.shape.end()[axis].as_constant().value());
}

}  // namespace

Attention::Attention(const FusionGroup& source) : fusion(source), op(*attention_of(source.anchor->op)) {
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

int Attention::function_registers(int scores) const {
  const bool has_functions = has_score_function() || has_mask_function();
  // Loads are issued ahead of their use, and each tensor has a pointer for each of two rows.
  const int for_tensors = fusion.loads.empty() ? 0 : scores / 4 + 4 * static_cast<int>(fusion.loads.size());
  return (has_functions ? 16 + scores / 2 : 0) + for_tensors + (op.dropout > 0 ? 24 : 0);
}

int Attention::in_place_function_registers(int scores) const {
  constexpr std::size_t most_cheap_ops = 12;
  if (fusion.epilogue.size() > most_cheap_ops) return function_registers(scores);
  int registers = (has_score_function() || has_mask_function() ? 8 : 0) + (op.dropout > 0 ? 8 : 0);
  for (const Placement& load : fusion.loads) {
    const Operand& tensor = load.operand;
    if (&tensor == stageable_bias()) continue;
    const int axes = (tensor.stride(-1) != 0 ? 1 : 0) + (tensor.stride(-2) != 0 ? 1 : 0);
    registers += axes == 2 ? 8 + scores : axes * 4;
  }
  return registers;
}

bool Attention::has_additive_function() const {
  const Problem& problem = *fusion.problem;
  const auto reads_score = [&](ValueId value) { return problem.values[value].score_use == ScoreUse::score; };
  ValueId logit = fusion.anchor->inputs[AttentionOp::score_function];
  while (logit != no_value) {
    if (!reads_score(logit)) return false;
    const Node& node = problem.nodes[problem.values[logit].producer];
    if (std::holds_alternative<ScoreOp>(node.op)) break;
    const auto* step = std::get_if<PointwiseOp>(&node.op);
    if (step == nullptr || (step->kind != PointwiseKind::add && step->kind != PointwiseKind::sub))
      return false;
    const int side = step->kind == PointwiseKind::add && reads_score(node.inputs[1]) ? 1 : 0;
    if (reads_score(node.inputs[1 - side])) return false;
    logit = node.inputs[side];
  }
  return has_score_function() && op.softcap == 0;
}

const Operand* Attention::stageable_bias() const {
  for (const auto& [value, operand] : fusion.loads) {
    const bool is_16_bit = operand.dtype == DType::f16 || operand.dtype == DType::bf16;
    if (value == fusion.anchor->inputs[AttentionOp::bias] && is_16_bit && operand.is_strided() &&
        operand.stride(-1) == 1 && operand.align >= 16 && !has(AttentionOp::kv_starts))
      return &operand;
  }
  return nullptr;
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

void declare_sequences(KernelBuilder& kernel, const Attention& attention) {
  const auto declare = [&](In which) {
    if (attention.has(which)) kernel.address(input_name(which), DType::i32, attention.input(which)->location);
    return attention.has(which);
  };
  kernel.flag("packed_queries", declare(In::cu_seqlens_q));
  kernel.flag("packed_keys", declare(In::cu_seqlens_kv));
  kernel.flag("used_queries", declare(In::seqlens_q));
  kernel.flag("used_keys", declare(In::seqlens_kv));
  kernel.flag("has_kv_starts", declare(In::kv_starts));
  kernel.size("sequences", attention.sequences);
  kernel.size("queries", attention.queries);
  kernel.size("keys", attention.keys);
  kernel.size("heads", attention.heads);
}

int clamped_length(std::int64_t length) {
  return static_cast<int>(length < 0 ? longest_sequence : std::min<std::int64_t>(length, longest_sequence));
}

void declare_window(KernelBuilder& kernel, const Attention& attention) {
  const AttentionOp& op = attention.op;
  kernel.flag("has_window", op.window_left >= 0);
  kernel.size("window_left", clamped_length(op.window_left));
  kernel.size("window_right", clamped_length(op.window_right));
  kernel.size("bottom_right", op.bottom_right ? 1 : 0);
}

void declare_scores(KernelBuilder& kernel, const Attention& attention) {
  const AttentionOp& op = attention.op;
  declare_window(kernel, attention);
  kernel.flag("has_softcap", op.softcap != 0);
  if (op.softcap != 0) {
    kernel.scalar("softcap", op.softcap);
    kernel.scalar("inverse_softcap", 1 / op.softcap);
  }
  kernel.flag("has_sinks", attention.has(In::sinks));
  if (const Operand* sinks = attention.input(In::sinks))
    kernel.address("sinks", sinks->dtype, sinks->location);

  kernel.flag("has_dropout", op.dropout > 0);
  std::string value_scale = "1.0f";
  if (op.dropout > 0) {
    kernel.address("seed", DType::i32, attention.input(In::seed)->location);
    kernel.size("least_kept_draw", std::llrint(op.dropout * 65536.0));
    value_scale = kernel.scalar("kept_scale", 1 / (1 - op.dropout));
  }

  bool by_head = false;
  const auto times = [&](In which) {
    const Operand* scale = attention.input(which);
    if (scale == nullptr) return std::string();
    const std::string_view name = input_name(which);
    const std::string address = kernel.address(name, DType::f32, scale->location);
    if (element_count(scale->shape) == 1) return " * *" + address;
    by_head = true;
    const std::string batch =
        kernel.stride_or_literal(fmt::format("{}_batch_stride", name), scale->strides[0]);
    const std::string head = kernel.stride_or_literal(fmt::format("{}_head_stride", name), scale->strides[1]);
    return fmt::format(" * {}[sequence * {} + head / params.heads_per_key_head * {}]", address, batch, head);
  };
  std::string scale = kernel.scalar("scale", op.scale);
  scale += times(In::q_scale);
  scale += times(In::k_scale);
  kernel.flag("reads_score_scale", attention.has(In::q_scale) || attention.has(In::k_scale));
  kernel.flag("scales_by_head", by_head);
  constexpr std::string_view function =
      "static float {}(const Params& params, int sequence, int head) {{ return {}; }}";
  kernel.member(fmt::format(function, "score_scale", scale));
  kernel.member(fmt::format(function, "value_scale", value_scale + times(In::v_scale)));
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
  for (const auto& [name, which] : {std::pair("q", In::q), {"k", In::k}, {"v", In::v}, {"qv", In::qv}})
    declare_heads(kernel, name, attention.input(which));
}

void limit_lengths(PlanBuilder& plan, const Attention& attention) {
  plan.limit("the number of queries", attention.queries, 0, longest_sequence);
  plan.limit("the number of keys", attention.keys, 0, longest_sequence);
  const Problem& problem = *attention.fusion.problem;
  const std::vector<ValueId>& inputs = attention.fusion.anchor->inputs;
  for (const In input : inputs_by_sequence(problem, inputs)) {
    const Expr& batch = problem.values[inputs[input]].shape[0];
    if (batch == attention.sequences) continue;
    plan.limit(fmt::format("the number of sequences in {}, less the number in q,", input_name(input)),
               batch + attention.sequences * -1, 0, 0);
  }
}

void add_padding_step(PlanBuilder& plan, const Attention& attention, const Operand* result, bool of_keys,
                      int splits, bool is_lse) {
  const bool has_padding =
      of_keys ? attention.has(In::seqlens_kv) || attention.has(In::kv_starts) : attention.has(In::seqlens_q);
  if (result == nullptr || !has_padding) return;
  constexpr int rows = 16;
  const Expr tiles = attention.tiles(of_keys ? attention.keys : attention.queries, rows);
  auto kernel = KernelBuilder::single_pass("attention/fill_padding.cuh", "FillPadding",
                                           attention.batch_heads(attention.heads) * tiles, 256);
  declare_sequences(kernel, attention);
  if (is_lse) {
    declare_rows(kernel, "result", result, splits > 1, -1, -2);
    kernel.stride("result_column_stride", 0);
  } else {
    declare_heads(kernel, "result", result, splits > 1);
  }
  kernel.flag("of_keys", of_keys);
  kernel.constant("rows", rows);
  kernel.constant("columns", is_lse ? 1 : fixed(*result, -1));
  kernel.size("tiles", tiles);
  kernel.size("splits", splits);
  kernel.size("result_heads", fixed(*result, -2));
  kernel.scalar("value", is_lse ? -std::numeric_limits<float>::infinity() : 0);
  plan.limit("the number of tiles of padding", kernel.shape.grid[0]);
  plan.add_step(kernel);
}

void declare_attention_inputs(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                              const AttentionTiling& tiling, bool stages_bias) {
  kernel.constant("head_size", attention.head_size);
  kernel.constant("value_size", attention.value_size);
  kernel.constant("pack", tiling.pack);
  kernel.constant("tile_queries", tiling.tile_queries);
  kernel.flag("split_kv", tiling.splits > 1);
  kernel.size("heads_per_key_head", attention.heads_per_key_head);
  kernel.size("batch_heads", attention.batch_heads(tiling.pack));
  kernel.size("tiles", attention.tiles(attention.queries, tiling.tile_queries));
  kernel.size("splits", tiling.splits);
  kernel.size("section", tiling.section);
  // With three waves in it, a causal mask's short tiles fill in around the long ones.
  const Expr head_tiles = max(attention.tiles(attention.queries, tiling.tile_queries), 1);
  kernel.size("last_section",
              attention.op.window_right < 0 ? 1 : ceil_div(3 * plan.gpu.sm_count, head_tiles));
  plan.limit("the number of tiles", tiling.count(attention));
  kernel.constant("page_size", attention.page_size);
  if (const Operand* table = attention.input(In::page_table)) {
    kernel.address("page_table", DType::i32, table->location);
    kernel.stride("page_table_stride", table->strides[0]);
  }
  limit_lengths(plan, attention);
  declare_sequences(kernel, attention);
  declare_scores(kernel, attention);
  declare_functions(kernel, attention, add_mask_spans_step(plan, attention, false), stages_bias);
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
  add_padding_step(plan, attention, o, false, splits);
  add_padding_step(plan, attention, lse, false, splits, true);
  declare_heads(kernel, "o", o, splits > 1);
  declare_rows(kernel, "lse", lse, splits > 1, -1, -2);
  kernel.scalar("lse_unit", splits == 1 && attention.op.lse_base2 ? std::numbers::log2e_v<float> : 1);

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
                          false,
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
