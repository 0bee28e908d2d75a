// An attention group as its kernels see it, and the parameters that every attention kernel declares.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include "jit/codegen/frame.h"
#include "jit/codegen/plan_builder.h"
#include "jit/engines/engine.h"
#include "jit/graph/ops/attention_rules.h"
#include "jit/support/math.h"

namespace kiln {

// A head's size, or its bytes, as a tile holds it.
constexpr int padded(int size, int multiple) { return static_cast<int>(round_up(size, multiple)); }

struct Attention {
  explicit Attention(const FusionGroup& source);

  // Not for the functions, which are the group's epilogue.
  const Operand* input(AttentionOp::Input which) const {
    return fusion.operands[which] ? &*fusion.operands[which] : nullptr;
  }
  bool has(AttentionOp::Input which) const { return fusion.anchor->inputs[which] != no_value; }
  bool has_score_function() const { return has(AttentionOp::bias) || has(AttentionOp::score_function); }
  bool has_mask_function() const { return has(AttentionOp::mask) || has(AttentionOp::mask_function); }
  bool has_fp8_cache() const { return input(AttentionOp::k)->dtype != op.operand_dtype; }
  // Whether O or S is too wide for the kernels that prefill was tuned on.
  bool is_wide() const { return std::max(head_size, value_size) > usual_head_size || has(AttentionOp::qv); }

  // Whether there is a bias or a score function, and the logit's slope by the uncapped score is 1.
  bool has_additive_function() const;
  // The bias, if it can be copied in pieces of 16 bytes along the keys.
  const Operand* stageable_bias() const;

  // What the functions and dropout take of a thread's registers, beside so many scores.
  int function_registers(int scores) const;
  // The same on Hopper, for functions that are applied to S in place.
  int in_place_function_registers(int scores) const;

  // How many packs of so many heads the batch has. Packed sequences count as one batch entry.
  Expr batch_heads(int heads_together) const;
  // Of one such pack, for the queries or the keys.
  Expr tiles(const Expr& tokens, int tile_tokens) const;

  // Sees q, k, v or o as tokens by head size, for each batch entry (or page) and head.
  static Frame frame_of(const Operand& operand);

  const FusionGroup& fusion;
  const AttentionOp& op;
  int heads;
  int heads_per_key_head;
  int head_size;
  int value_size;
  int page_size = 0;  // 0: the keys are not paged
  Expr sequences;
  Expr queries;  // of each sequence, or of all if they are packed
  Expr keys;     // the same, at most
};

struct AttentionTiling {
  int pack;          // heads that share a tile
  int tile_queries;  // of each of them
  int splits;        // split-KV
  int section;       // packs whose tiles are walked together

  Expr count(const Attention& attention) const {
    return attention.batch_heads(pack) * attention.tiles(attention.queries, tile_queries) * splits;
  }
  // One for each tile. Packed rows that no sequence has need a block too.
  Expr blocks(const Attention& attention) const {
    const bool is_packed = attention.has(AttentionOp::cu_seqlens_q);
    return is_packed ? max(count(attention), min(attention.queries, 1)) : count(attention);
  }
};

// Names a tensor whose rows cannot be moved 16 bytes at a time. Null ones are skipped.
Unsupported misaligned_rows(List<std::pair<const char*, const Operand*>> tensors);

// A length or a side of the window, as a Mask takes it. -1 is unbounded.
int clamped_length(std::int64_t length);

// What attention/sequences.cuh reads.
void declare_sequences(KernelBuilder& kernel, const Attention& attention);

// The built-in mask.
void declare_window(KernelBuilder& kernel, const Attention& attention);

// That, the scales, the softcap, the sinks and dropout.
void declare_scores(KernelBuilder& kernel, const Attention& attention);

// The shape of partial results.
Shape with_splits(Shape shape, int splits);

// Derives `pack_gqa`, and checks it and `split_kv`.
Unsupported resolve_tiling(const Attention& attention, int tile_m, int split_kv, int& pack_gqa);

// Declares a tensor like q or o, or its absence: the function `name` from a RowIndex to its address, and how
// the row's elements lie.
void declare_heads(KernelBuilder& kernel, const std::string& name, const Operand* operand,
                   bool has_splits = false);

// The same for q, k and v, for a kernel that loads them without TMA.
void declare_operands(KernelBuilder& kernel, const Attention& attention);

// Keeps the queries and the keys to what tile/mask.cuh can count, and each input to the number of sequences.
void limit_lengths(PlanBuilder& plan, const Attention& attention);

// Adds a launch that gives 0 to the padding of a result like q or k, or -infinity to that of the LSE. It
// does nothing where the lengths leave no padding.
void add_padding_step(PlanBuilder& plan, const Attention& attention, const Operand* result, bool of_keys,
                      int splits, bool is_lse = false);

// Lengths, offsets, the masks, the functions and the scales.
void declare_attention_inputs(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                              const AttentionTiling& tiling, bool stages_bias = false);

// Where the kernel writes. Split keys and maxima leave partial results in the workspace.
class AttentionResults {
 public:
  // `warps` is the number of consumer warps in the whole grid.
  AttentionResults(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention, int splits,
                   const Expr& warps);

  // Adds the launches that follow the kernel's.
  void finish(PlanBuilder& plan) const;

 private:
  const Attention& attention_;
  Shape shape_;
  std::optional<Operand> partial_o_, partial_lse_, o_amax_, probability_amax_;
};

}  // namespace kiln
