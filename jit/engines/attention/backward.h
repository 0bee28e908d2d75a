// What the engines of attention's backward pass share: the launches before and after their GEMMs, and what
// attention/backward_work.cuh reads.
#pragma once

#include <optional>
#include <string_view>

#include "jit/codegen/plan_builder.h"
#include "jit/engines/attention/attention.h"
#include "jit/engines/engine.h"

namespace kiln {

// Of a RowStats.
constexpr int row_stats_bytes(int queries) { return 8 * queries + 16; }

struct AttentionBackward : Attention {
  explicit AttentionBackward(const FusionGroup& source);

  // Names a tensor whose rows cannot be moved 16 bytes at a time.
  Unsupported misaligned() const;
  Unsupported split_misfit(int split_heads) const;

  bool packed;
  bool deterministic;
  const Operand* dq;  // null if it is not used
  const Operand* dk;
  const Operand* dv;
  const Operand* dbias;
};

// dQ's f32 accumulator, to which the blocks with resident K and V add atomically.
struct DqAccumulator {
  std::string_view layout;  // a struct of tile/dq_setup.cuh
  int columns;              // at least the head size
};

// How a launch of GEMMs divides its work.
struct BackwardTiling {
  bool kv_resident;   // or Q and dO
  int rows;           // of a tile
  int section_tiles;  // that are walked together, rounded up to whole heads
  bool writes_dbias;  // only with resident Q
  bool stages_bias = false;
};

class BackwardLaunches {
 public:
  // Adds the first launch. The query heads of a KV head are shared out over `splits` blocks, which divides
  // their number. The workspace gets up to 32 `counters`, all 0.
  BackwardLaunches(PlanBuilder& plan, const AttentionBackward& attention, int slot_queries,
                   std::optional<DqAccumulator> dq_accum, int splits = 1, int counters = 0);

  // Declares, for a launch of GEMMs: the sequences, the masks, the functions and the scale; params.row_stats
  // and params.dq_accum; and the functions dq, dk and dv, from a RowIndex to an address. Adds the launch that
  // a mask function needs, and returns the number of tiles.
  Expr declare(KernelBuilder& kernel, const BackwardTiling& tiling) const;
  Location counter(int index) const;

  // Adds the launches that follow the GEMMs.
  void finish() const;

 private:
  Expr head_slots() const { return attention_.tiles(attention_.queries, slot_queries_); }
  Expr slots() const { return attention_.batch_heads(1) * head_slots(); }
  void declare_slots(KernelBuilder& kernel) const;
  void declare_gradients(KernelBuilder& kernel) const;
  void add_prepare_step(int counters) const;
  void add_finish_step() const;
  void add_dbias_step() const;

  PlanBuilder& plan_;
  const AttentionBackward& attention_;
  int slot_queries_;
  std::optional<DqAccumulator> dq_accum_;
  int splits_;
  Location counters_, row_stats_, dq_accum_location_;
  std::optional<Operand> partial_dk_, partial_dv_, partial_dsinks_;
  std::optional<Operand> dbias_of_each_score_;
};

}  // namespace kiln
