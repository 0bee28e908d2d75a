// The host's side of gemm/sm90/store_epilogue.cuh: how a warp's accumulators leave for global memory.
#pragma once

#include <vector>

#include "jit/codegen/epilogue.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/knobs.h"

namespace kiln {

// Whether it can apply one of a GEMM's quantisations.
bool can_quantize(const FusionGroup& fusion, const Quantization& one);

// Every size and swizzle follows from the knobs for the subtile, the store order, the buffers and the
// deferred stores.
class StoreEpilogue {
 public:
  // Fills in the first three for tiles of `span` columns of the result.
  static void derive(const FusionGroup& fusion, int span, HopperGemmKnobs& knobs);

  // Whether stores can be deferred: the subtiles must be all that is stored, 16 bits wide, and one box each.
  static bool can_defer(const FusionGroup& fusion, const HopperGemmKnobs& knobs);

  StoreEpilogue(const FusionGroup& fusion, const HopperGemmKnobs& knobs);

  // The columns that are computed and stored at a time.
  int columns() const { return columns_; }
  // In the order in which they are stored, which is after the ordinary outputs.
  std::vector<Quantization> quantizations() const;
  int deferred_registers() const { return deferred_stores_ * columns_ / 4; }
  // Of shared memory.
  int warp_bytes() const { return buffers_ * buffer_bytes_ + exchange_bytes(); }

  // `rows` of a tile are stored together, 16 by each warp.
  Unsupported misfit(int rows, int span) const;
  // Renders the epilogue too.
  void declare(KernelBuilder& kernel) const;

 private:
  int exchange_bytes() const;

  const FusionGroup& fusion_;
  Frame frame_;
  int buffers_;
  int columns_;
  int deferred_stores_;
  int buffer_bytes_;
  bool stores_rows_first_;
};

}  // namespace kiln
