// The host's side of gemm/sm90/mainloop.cuh, which both Hopper GEMM engines use.
#pragma once

#include "jit/codegen/plan_builder.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/gemm.h"

namespace kiln {

inline constexpr Capability hopper_capability{
    .kind = FusionKind::matmul,
    .architectures = {Arch::sm90a},
    .input_dtypes = {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2},
    .output_dtypes = scalar_dtypes,
};

// Why TMA cannot load the group's operands, or wgmma multiply them.
Unsupported inspect_hopper_gemm(const FusionGroup& fusion);

// The K of a stage whose rows are one swizzle long.
int least_tile_k(const FusionGroup& fusion);

struct HopperMainloop {
  HopperMainloop(Gemm oriented, const auto& knobs, bool pingpong, int split_k)
      : gemm(std::move(oriented)),
        tile_m(knobs.tile_m),
        tile_n(knobs.tile_n),
        tile_k(knobs.tile_k),
        stages(knobs.stages),
        consumers(knobs.consumers),
        consumer_rows(pingpong ? tile_m : tile_m / consumers),
        cluster_m(knobs.cluster_m),
        cluster_n(knobs.cluster_n),
        split_k(split_k),
        raster_group(knobs.raster_group),
        evict_first(knobs.evict_first),
        pdl(knobs.pdl != 0) {}

  int stage_bytes() const { return (tile_m + tile_n) * tile_k * gemm.a.operand.element_bytes(); }
  // Its barriers and scales, for each stage.
  int stage_extras() const;
  int pipeline_bytes() const { return stages * stage_extras() + (gemm.has_block_scales() ? 0 : 8); }
  int scale_warps() const;
  int producer_threads() const { return 32 * (1 + scale_warps()); }

  bool promotes() const { return gemm.a.operand.element_bytes() == 1; }
  // A tile too wide for two sets of accumulators is promoted in halves.
  int wgmma_n() const { return promotes() && tile_n > 208 ? tile_n / 2 : tile_n; }
  int accumulators() const { return consumer_rows * tile_n / 128; }
  // A lone consumer has no other to overlap its promotions with, but has the registers for a second partial
  // sum.
  int partial_sums() const {
    return !promotes() ? 0 : consumers == 1 && tile_k > 128 && accumulators() <= 64 ? 2 : 1;
  }
  // What a thread needs within the main loop.
  int registers() const { return accumulators() + partial_sums() * wgmma_n() / 2 + 32; }

  int cluster_blocks() const { return cluster_m * cluster_n * split_k; }
  Expr clusters() const {
    return gemm.tiles(tile_m / gemm.a.duals() * cluster_m, tile_n / gemm.b.duals() * cluster_n);
  }

  // The columns that a flexible tile takes.
  Expr width() const;

  Unsupported misfit() const;
  void declare(KernelBuilder& kernel, const FusionGroup& fusion, PlanBuilder& plan) const;

  Gemm gemm;
  int tile_m, tile_n, tile_k, stages;
  int consumers;      // warpgroups
  int consumer_rows;  // of a tile, for each of them
  int cluster_m, cluster_n, split_k;
  int raster_group, evict_first;
  bool pdl;
  int flex = 0;
};

}  // namespace kiln
