// The host's side of gemm/sm90/store_epilogue.cuh: how a warp's accumulators leave for global memory.
#pragma once

#include <vector>

#include "jit/codegen/epilogue.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/gemm.h"

namespace kiln {

// Whether it can apply one of a GEMM's quantisations.
bool can_quantize(const FusionGroup& fusion, const Quantization& one);

// The knobs that every size and swizzle follows from. An engine's own have these names too.
struct StoreSettings {
  static StoreSettings of(const auto& knobs, int deferred = 0) {
    return {knobs.store_buffers, knobs.subtile_n, knobs.store_order, deferred};
  }

  int store_buffers, subtile_n, store_order, deferred_stores;
};

class StoreEpilogue {
 public:
  // Fills in the first three for tiles of `span` columns of the result.
  static void derive(const FusionGroup& fusion, int span, auto& knobs) {
    kiln::derive(knobs, knobs.subtile_n, usual_subtile(fusion, span));
    // The two orders came within 1.5% of each other on an H100.
    kiln::derive(knobs, knobs.store_order, 0);
    kiln::derive(knobs, knobs.store_buffers, usual_buffers(fusion, knobs.subtile_n));
  }

  // Whether stores can be deferred: the subtiles must be all that is stored, 16 bits wide, and one box each.
  static bool can_defer(const FusionGroup& fusion, const StoreSettings& knobs);

  StoreEpilogue(const FusionGroup& fusion, const StoreSettings& knobs);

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
  static int usual_subtile(const FusionGroup& fusion, int span);
  static int usual_buffers(const FusionGroup& fusion, int subtile_n);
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
