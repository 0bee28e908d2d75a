// What the two products on mma.sync have in common.
#pragma once

#include "jit/engines/gemm/widening.h"
#include "jit/engines/plan_builder.h"

namespace kiln {

inline constexpr Capability mma_capability{
    .kind = GroupKind::matmul,
    .architectures = every_architecture,
    .input_dtypes = tensor_core_dtypes,
    .output_dtypes = scalar_dtypes,
};

// Read from the knobs m, n, k and dependent.
struct MmaProduct {
  MmaProduct(Product oriented, const Knobs& knobs, bool widened);

  int span() const { return tile_n / product.b.twins(); }
  bool scales_sums() const {
    return a.scaling == FactorFormat::Scaling::sums || b.scaling == FactorFormat::Scaling::sums;
  }

  // Declares the operands and the epilogue of a kernel whose threads and resident blocks are set, and adds
  // it.
  void add_step(KernelBuilder& kernel, const Group& group, const Knobs& knobs, PlanBuilder& plan) const;

  Product product;
  FactorFormat a, b;
  int tile_m, tile_n, tile_k;
};

}  // namespace kiln
