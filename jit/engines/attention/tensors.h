// Declares what attention/work.cuh and attention/output.cuh read, which does not depend on how a kernel
// multiplies.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "jit/engines/attention/attention.h"
#include "jit/engines/engine.h"
#include "jit/engines/plan_builder.h"

namespace kiln {

struct AttentionTiling {
  int pack;          // heads that share a tile
  int tile_queries;  // of each of them
  int parts;         // of the keys
  int section;       // streams that are walked together

  Expr count(const Attention& attention) const {
    return attention.streams(pack) * attention.tiles(attention.queries, tile_queries) * parts;
  }
};

// Names a tensor whose rows cannot be moved 16 bytes at a time. Null ones are skipped.
Objection misaligned_rows(List<std::pair<const char*, const Operand*>> tensors);

// The mask, the scales, the softcap and the sinks.
void declare_scores(KernelBuilder& kernel, const Attention& attention);

// The shape of partial results.
Shape with_parts(Shape shape, int parts);

// Derives the knob `pack`, and checks it and `split`.
Objection settle_tiling(const Attention& attention, Knobs& knobs);

// Declares a tensor like q or o, or its absence: the function `name` from a RowIndex to its address, and how
// the row's elements lie.
void declare_heads(KernelBuilder& kernel, const std::string& name, const Operand* operand,
                   bool has_parts = false);

// The same for q, k and v, for a kernel that loads them without TMA.
void declare_operands(KernelBuilder& kernel, const Attention& attention);

// Keeps the queries and the keys to what tile/mask.cuh can count.
void limit_lengths(PlanBuilder& plan, const Attention& attention);

// Lengths, offsets, the mask and the scales.
void declare_attention_inputs(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention,
                              const AttentionTiling& tiling);

// Where the kernel writes. Split keys and maxima leave partial results in the workspace.
class AttentionResults {
 public:
  // `warps` is the number of math warps in the whole grid.
  AttentionResults(KernelBuilder& kernel, PlanBuilder& plan, const Attention& attention, int parts,
                   const Expr& warps);

  // Adds the launches that follow the kernel's.
  void finish(PlanBuilder& plan) const;

 private:
  const Attention& attention_;
  Shape shape_;
  std::optional<Operand> partial_o_, partial_lse_, o_amax_, probability_amax_;
};

}  // namespace kiln
