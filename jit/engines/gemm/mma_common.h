// What the two products on mma.sync have in common.
#pragma once

#include "jit/codegen/plan_builder.h"
#include "jit/engines/gemm/widening.h"

namespace kiln {

inline constexpr Capability mma_capability{
    .kind = FusionKind::matmul,
    .architectures = every_architecture,
    .input_dtypes = tensor_core_dtypes,
    .output_dtypes = scalar_dtypes,
};

struct MmaGemmLayout {
  MmaGemmLayout(Gemm oriented, const auto& knobs, bool widened)
      : gemm(std::move(oriented)),
        a(gemm.a, widened ? widened_dtype(gemm) : gemm.a.operand.dtype),
        b(gemm.b, widened ? widened_dtype(gemm) : gemm.b.operand.dtype),
        tile_m(knobs.tile_m),
        tile_n(knobs.tile_n),
        tile_k(knobs.tile_k),
        pdl(knobs.pdl != 0) {}

  int span() const { return tile_n / gemm.b.twins(); }
  bool scales_sums() const {
    return a.scaling == FactorFormat::Scaling::sums || b.scaling == FactorFormat::Scaling::sums;
  }

  // Declares the operands and the epilogue of a kernel whose threads and resident blocks are set, and adds
  // it.
  void add_step(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const;

  Gemm gemm;
  FactorFormat a, b;
  int tile_m, tile_n, tile_k;
  bool pdl;
};

}  // namespace kiln
