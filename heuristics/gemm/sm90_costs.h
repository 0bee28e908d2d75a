// Estimates how long a Hopper GEMM takes with given knobs.
#pragma once

#include <cstdint>

#include "jit/engines/gemm/knobs.h"

namespace kiln {

struct GemmSizes {
  std::int64_t matrices, m, n, k;  // k counts 16 bits as one
  std::int64_t bytes;              // of all operands and results
  double instructions;             // of the epilogue, for each accumulator
  int packing;                     // elements in 16 bits
  bool has_block_scales;
};

// Roughly, for each element of the result.
double epilogue_instructions(const FusionGroup& fusion);

// In microseconds on an H100. Only the order of estimates is meant to be right.
double estimate_gemm(const GemmSizes& sizes, const HopperGemmKnobs& resolved, const GpuProfile& gpu);
double estimate_gemm(const GemmSizes& sizes, const HopperSplitKnobs& resolved, const GpuProfile& gpu);

}  // namespace kiln
