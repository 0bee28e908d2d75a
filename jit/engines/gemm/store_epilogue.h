// The host's side of gemm/sm90/fragment_writer.cuh: how a warp's accumulators leave for global memory.
#pragma once

#include <vector>

#include "jit/codegen/epilogue.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/knobs.h"

namespace kiln {

// Whether the writer can apply one of a product's quantisations.
bool can_drain(const FusionGroup& fusion, const Quantization& one);

// Read from the knobs drain, retire, buffers and hold. Every size and swizzle of the writer follows from
// these.
class Drain {
 public:
  // Fills in the first three for tiles of `span` columns of the result.
  static void derive(const FusionGroup& fusion, int span, HopperGemmKnobs& knobs);

  // Whether chunks can wait in registers: they must be all that is stored, 16 bits wide, and one box each.
  static bool can_hold(const FusionGroup& fusion, const HopperGemmKnobs& knobs);

  Drain(const FusionGroup& fusion, const HopperGemmKnobs& knobs);

  // The columns that are computed and stored at a time.
  int columns() const { return columns_; }
  // In the order in which they are stored, which is after the ordinary outputs.
  std::vector<Quantization> quantizations() const;
  int held_registers() const { return held_chunks_ * columns_ / 4; }
  // Of shared memory.
  int warp_bytes() const { return buffers_ * buffer_bytes_ + exchange_bytes(); }

  // `rows` of a tile are drained together, 16 by each warp.
  Unsupported misfit(int rows, int span) const;
  // Renders the epilogue too.
  void declare(KernelBuilder& kernel) const;

 private:
  int exchange_bytes() const;

  const FusionGroup& fusion_;
  Frame frame_;
  int buffers_;
  int columns_;
  int held_chunks_;
  int buffer_bytes_;
  bool retires_rows_first_;
};

}  // namespace kiln
