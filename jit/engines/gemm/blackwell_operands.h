// The operands of both Blackwell GEMM engines, with the block scales that their tensor cores apply.
#pragma once

#include "jit/codegen/plan_builder.h"
#include "jit/engines/gemm/gemm.h"

namespace kiln {

// Why they are not two 16-bit operands, two of FP8, or two of one of MXFP8, MXFP4 and NVFP4; or why TMA
// cannot load them.
Unsupported inspect_blackwell_operands(const FusionGroup& fusion);

// A stage is one swizzle of 128 bytes deep.
struct BlackwellOperands {
  // `blocks` share the columns of a tile, and each has `rows` rows of it.
  BlackwellOperands(const FusionGroup& fusion, int rows, int columns, int sharing_blocks = 1)
      : gemm(fusion), tile_m(rows), tile_n(columns), blocks(sharing_blocks) {}

  int span() const { return tile_n / gemm.b.duals(); }
  Expr tiles() const { return gemm.tiles(tile_m * blocks, span()); }
  // As gemm/scale_chunks.cuh counts them, in each stage.
  int scale_chunks() const;
  // With its scales and barriers.
  int stage_bytes() const;

  Unsupported misfit() const;
  void declare(KernelBuilder& kernel, PlanBuilder& plan) const;

  Gemm gemm;
  int tile_m, tile_n, blocks;
};

}  // namespace kiln
