// The launches that come before and after the GEMMs of attention's backward pass.
#include "jit/engines/attention/backward.h"

#include <bit>
#include <numbers>

#include "jit/codegen/reduce_step.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/attention/functions.h"
#include "jit/engines/elementwise/pointwise.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

using In = AttentionOp::Input;
using Backward = AttentionBackwardOp;

constexpr int threads = 256;

// Declares the function `name`, from a place `at` to its View, which has `rows` rows. A QuerySlot's ends with
// its tokens.
void declare_view(KernelBuilder& kernel, const std::string& name, const Operand& operand, const Frame& frame,
                  std::string_view rows = "at.tokens.end") {
  kernel.member(fmt::format(
      "template <class Place>\nstatic auto {}(const Params& params, const Place& at) {{\n  return {};\n}}",
      name, render_view(kernel, name, operand, frame, rows, frame.column.extent.to_string())));
}

// The threads that share a row, 8 elements to each.
int threads_across(std::int64_t size) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(size / 8)));
}

// The general reduction, made for long axes, took 0.4 ms to add two splits of 8 million on an H100.
void add_join_step(PlanBuilder& plan, const Operand& partial, const Operand& gradient) {
  const Frame frame = Attention::frame_of(gradient);
  const int across = threads_across(frame.column.extent.as_constant().value());
  auto kernel = KernelBuilder::single_pass("attention/backward_join.cuh", "BackwardJoin",
                                           frame.tiles(threads / across, 8 * across), threads);
  kernel.constant("across", across);
  kernel.member(render_extents(kernel, "", frame));
  kernel.size("splits", partial.shape[0]);
  kernel.stride("split_stride", partial.strides[0]);
  declare_view(kernel, "partial", partial, frame, "params.rows");
  declare_view(kernel, "gradient", gradient, frame, "params.rows");
  plan.limit("the number of rows of a gradient", kernel.shape.grid[0]);
  plan.add_step(kernel);
}

}  // namespace

AttentionBackward::AttentionBackward(const FusionGroup& source)
    : Attention(source),
      packed(has(In::cu_seqlens_q)),
      deterministic(std::get<Backward>(source.anchor->op).deterministic),
      dq(source.destination(Backward::dq)),
      dk(source.destination(Backward::dk)),
      dv(source.destination(Backward::dv)),
      dbias(source.destination(Backward::dbias)) {}

Unsupported AttentionBackward::misaligned() const {
  return misaligned_rows({{"q", input(In::q)},
                          {"k", input(In::k)},
                          {"v", input(In::v)},
                          {"do", input(AttentionOp::d_o)},
                          {"dq", dq},
                          {"dk", dk},
                          {"dv", dv}});
}

Unsupported AttentionBackward::split_misfit(int split_heads) const {
  if (split_heads <= heads_per_key_head) return std::nullopt;
  return fmt::format("split must be at most the {} query heads of a KV head", heads_per_key_head);
}

BackwardLaunches::BackwardLaunches(PlanBuilder& plan, const AttentionBackward& attention, int slot_queries,
                                   std::optional<DqAccumulator> dq_accum, int splits, int counters)
    : plan_(plan), attention_(attention), slot_queries_(slot_queries), dq_accum_(dq_accum), splits_(splits) {
  const auto floats = [&](const Shape& shape) { return plan.workspace.allocate(DType::f32, shape); };
  counters_ = plan.workspace.allocate(DType::i32, {counters}).location;
  row_stats_ = floats({slots() * (row_stats_bytes(slot_queries) / 4)}).location;
  if (dq_accum) dq_accum_location_ = floats({slots() * slot_queries * dq_accum->columns}).location;
  if (splits > 1 && attention.dk != nullptr) partial_dk_ = floats(with_splits(attention.dk->shape, splits));
  if (splits > 1 && attention.dv != nullptr) partial_dv_ = floats(with_splits(attention.dv->shape, splits));
  if (attention.has(In::sinks) && attention.fusion.destination(Backward::dsinks) != nullptr) {
    partial_dsinks_ =
        floats({attention.batch_heads(attention.heads), attention.heads, head_slots() * (threads / 32)});
  }
  limit_lengths(plan, attention);
  plan.limit("the number of tiles of queries", slots());
  add_prepare_step(counters);
  add_padding_step(plan, attention, attention.dq, false, 1);
  add_padding_step(plan, attention, partial_dk_ ? &*partial_dk_ : attention.dk, true, splits);
  add_padding_step(plan, attention, partial_dv_ ? &*partial_dv_ : attention.dv, true, splits);
  if (attention.dbias != nullptr) {
    dbias_of_each_score_ = add_clear_step(
        plan, DType::f32, {attention.sequences, attention.heads, attention.queries, attention.keys});
  }
}

Location BackwardLaunches::counter(int index) const {
  return {counters_.tensor, counters_.byte_offset + 4 * index};
}

void BackwardLaunches::declare_slots(KernelBuilder& kernel) const {
  declare_sequences(kernel, attention_);
  kernel.size("head_slots", head_slots());
  kernel.constant("head_size", attention_.head_size);
  kernel.constant("value_size", attention_.value_size);
  kernel.constant("slot_queries", slot_queries_);
  kernel.constant("dq_columns", dq_accum_ ? dq_accum_->columns : 0);
  kernel.address("row_stats", DType::f32, row_stats_);
  if (!dq_accum_) return;
  kernel.address("dq_accum", DType::f32, dq_accum_location_);
  kernel.type("DqLayout", fmt::format("{}<slot_queries>", dq_accum_->layout));
}

void BackwardLaunches::declare_gradients(KernelBuilder& kernel) const {
  declare_heads(kernel, "dq", attention_.dq);
  declare_heads(kernel, "dk", partial_dk_ ? &*partial_dk_ : attention_.dk, splits_ > 1);
  declare_heads(kernel, "dv", partial_dv_ ? &*partial_dv_ : attention_.dv, splits_ > 1);
}

Expr BackwardLaunches::declare(KernelBuilder& kernel, const BackwardTiling& tiling) const {
  declare_slots(kernel);
  declare_scores(kernel, attention_);
  declare_functions(kernel, attention_, add_mask_spans_step(plan_, attention_, tiling.kv_resident),
                    tiling.stages_bias);
  kernel.flag("writes_dbias", tiling.writes_dbias);
  if (tiling.writes_dbias) {
    kernel.address("dbias", DType::f32, dbias_of_each_score_.value().location);
    kernel.stride("dbias_stride",
                  WorkspaceLayout::with_padded_rows(DType::f32, dbias_of_each_score_->shape).back());
  }
  const int resident_heads = tiling.kv_resident ? attention_.heads_per_key_head : 1;
  const int splits = tiling.kv_resident ? splits_ : 1;
  const Expr& tokens = tiling.kv_resident ? attention_.keys : attention_.queries;
  const Expr batch_heads = attention_.batch_heads(resident_heads) * splits;
  const Expr tiles = attention_.tiles(tokens, tiling.rows);
  kernel.size("heads_per_key_head", attention_.heads_per_key_head);
  kernel.size("resident_heads", resident_heads);
  kernel.size("head_splits", splits);
  kernel.size("batch_heads", batch_heads);
  kernel.size("tiles", tiles);
  kernel.size("section", ceil_div(tiling.section_tiles, max(ceil_div(tokens, tiling.rows), 1)));

  declare_gradients(kernel);
  Expr count = batch_heads * tiles;
  plan_.limit("the number of tiles", count);
  return count;
}

void BackwardLaunches::add_prepare_step(int counters) const {
  // The counters must be cleared even if there is no query.
  auto kernel = KernelBuilder::single_pass("attention/backward_prepare.cuh", "BackwardPrepare",
                                           max(slots(), 1), threads);
  // Unbounded, heads of 64 take 68 registers, which leaves room for only three blocks.
  kernel.resident_blocks = attention_.value_size <= 64 ? 4 : 1;
  declare_slots(kernel);
  kernel.size("slots", slots());
  kernel.address("counters", DType::i32, counters_);
  kernel.flag("has_score_function", attention_.has_score_function());
  kernel.size("counter_count", counters);
  kernel.constant("across", threads_across(attention_.value_size));
  kernel.scalar("to_base_e", attention_.op.lse_base2 ? std::numbers::ln2_v<float> : 1);
  const Frame frame = Attention::frame_of(*attention_.input(AttentionOp::saved_o));
  declare_view(kernel, "o", *attention_.input(AttentionOp::saved_o), frame);
  declare_view(kernel, "d_o", *attention_.input(AttentionOp::d_o), frame);
  declare_view(kernel, "lse", *attention_.input(AttentionOp::saved_lse), {{{-3}, {-2}}, {-1}, {}});
  if (attention_.packed) {
    kernel.size("splits", splits_);
    kernel.size("key_heads", attention_.heads / attention_.heads_per_key_head);
    declare_gradients(kernel);
  }
  kernel.flag("has_dsinks", partial_dsinks_.has_value());
  if (partial_dsinks_) {
    const Operand& sinks = *attention_.input(In::sinks);
    kernel.address("sinks", sinks.dtype, sinks.location);
    kernel.address("dsinks", DType::f32, partial_dsinks_->location);
  }
  plan_.add_step(kernel);
}

void BackwardLaunches::add_finish_step() const {
  auto kernel =
      KernelBuilder::single_pass("attention/backward_finish.cuh", "BackwardFinish", slots(), threads);
  declare_slots(kernel);
  kernel.scalar("scale", attention_.op.scale);
  declare_view(kernel, "dq", *attention_.dq, Attention::frame_of(*attention_.dq));
  plan_.add_step(kernel);
}

void BackwardLaunches::add_dbias_step() const {
  const Operand& each = dbias_of_each_score_.value();
  const Operand& dbias = *attention_.dbias;
  std::vector<int> shared;
  Operand sums{dbias.location, dbias.dtype, {}, {}, dbias.align};
  for (int axis = -4; axis < 0; ++axis) {
    const Expr& extent = each.shape.end()[axis];
    if (extent != 1 && (-axis > std::ssize(dbias.shape) || dbias.shape.end()[axis] == 1)) {
      shared.push_back(axis + 4);
    } else {
      sums.shape.push_back(extent);
      sums.strides.push_back(dbias.stride(axis));
    }
  }
  if (shared.empty()) return add_copy_step(plan_, attention_.fusion, each, sums);
  add_reduce_step(plan_, Reduction::sum, each, shared, sums);
}

void BackwardLaunches::finish() const {
  if (dbias_of_each_score_) add_dbias_step();
  if (dq_accum_) add_finish_step();
  if (partial_dk_) add_join_step(plan_, *partial_dk_, *attention_.dk);
  if (partial_dv_) add_join_step(plan_, *partial_dv_, *attention_.dv);
  if (partial_dsinks_) {
    add_reduce_step(plan_, Reduction::sum, *partial_dsinks_, {0, 2},
                    *attention_.fusion.destination(Backward::dsinks));
  }
}

}  // namespace kiln
