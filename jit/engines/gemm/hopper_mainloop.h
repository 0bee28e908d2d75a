// The host's side of gemm/hopper_mainloop.cuh, which both Hopper product engines use.
#pragma once

#include "jit/engines/engine.h"
#include "jit/engines/gemm/product.h"
#include "jit/engines/plan_builder.h"

namespace kiln {

inline constexpr Capability hopper_product{
    .kind = GroupKind::matmul,
    .architectures = {Arch::sm90a},
    .input_dtypes = {DType::f16, DType::bf16},
    .output_dtypes = scalar_dtypes,
};

// Why TMA cannot load the group's operands.
Objection inspect_hopper_product(const Group& group);

// Read from the knobs m, n, k, stages, groups, cluster_m, cluster_n, band, once and dependent.
struct HopperMainloop {
  HopperMainloop(Product oriented, const Knobs& knobs, bool pingpong, int depth_parts);

  int stage_bytes() const { return (tile_m + tile_n) * tile_k * 2; }
  int ring_bytes() const { return 16 * stages; }
  int accumulators() const { return group_rows * tile_n / 128; }
  int cluster_blocks() const { return cluster_m * cluster_n * split; }
  Expr clusters() const {
    return product.frame.tiles(tile_m / product.a.twins() * cluster_m,
                               tile_n / product.b.twins() * cluster_n);
  }

  Objection misfit() const;
  void declare(KernelBuilder& kernel, const Knobs& knobs, PlanBuilder& plan) const;

  Product product;
  int tile_m, tile_n, tile_k, stages;
  int groups;      // math warpgroups
  int group_rows;  // of a tile, for each of them
  int cluster_m, cluster_n, split;
};

}  // namespace kiln
