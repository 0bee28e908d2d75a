// What the loaders and the math warpgroups of the Hopper products share: a ring of stages, and the block's
// place in its cluster. A is the operand that takes wgmma's 64-row side.
#pragma once

#include "ptx/thread.cuh"
#include "tile/box.cuh"
#include "tile/groups.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// Tensor cores add FP8 products with about 14 bits. After so many, the sum moves on to f32, with its scales.
constexpr int promotion_depth = 128;

// One operand's part of a stage: Side::extent rows of A, or columns of B, by tile_k. For twin products it
// holds Side::span of one's operand, and then the same of the other's.
template <class Config, class Side>
struct OperandTile {
  using Tile = Choose<Side::transposed, SharedTile<typename Side::Element, Config::tile_k, Side::extent>,
                      SharedTile<typename Side::Element, Side::extent, Config::tile_k>>;
  static constexpr int twins = Side::extent / Side::span;
  static constexpr int twin_boxes = Side::transposed ? Tile::boxes / twins : Tile::boxes;

  // The blocks that share an operand each fetch a slice of its rows for all of them. TMA fills a row outside
  // a tensor slowly (about 10 ns on an H100), so the slices of a short operand are short too. The rest of the
  // tile then holds anything, and yields results that are never stored.
  static int fetched_bytes(const typename Config::Params& params) {
    return Side::slice_rows(params) * Side::sharers * twins * twin_boxes * 128;
  }

  static constexpr u32 step_to(int outer, int depth) {
    return Side::transposed ? Tile::step_to(depth, outer) : Tile::step_to(outer, depth);
  }

  Tile tile;
};

template <class Config>
struct Stage {
  OperandTile<Config, typename Config::A> a;
  OperandTile<Config, typename Config::B> b;
};

// A cluster is cluster_m x cluster_n neighbouring tiles, times the blocks that split their depth.
template <class Config>
struct ClusterPlace {
  static constexpr int tiles = Config::cluster_m * Config::cluster_n;
  static constexpr int blocks = tiles * Config::split;

  static constexpr bool in_pairs =
      Config::group_form == GroupForm::packed_rows && Config::cluster_m == 2 && Config::cluster_n == 1;

  static int rank() { return blockIdx.x % blocks; }
  static int row() { return rank() % Config::cluster_m; }
  static int column() { return rank() % tiles / Config::cluster_m; }
  static int part() { return rank() / tiles; }
  static unsigned index() { return blockIdx.x / blocks; }
  static unsigned count() { return gridDim.x / blocks; }

  static auto schedule(const typename Config::Params& params) {
    return gemm_schedule<Config, Config::A::span * Config::cluster_m, Config::B::span * Config::cluster_n,
                         in_pairs>(params, Config::extents(params), params.band);
  }

  template <class Schedule>
  static auto own_tile(const typename Config::Params& params, const Schedule& schedule, unsigned index) {
    auto origin = schedule[index].moved(0, column() * Config::B::span);
    origin = is_side_by_side(origin) ? origin.moved(0, row() * Config::B::span)
                                     : origin.moved(row() * Config::A::span, 0);
    origin.row = drawn_back<typename Config::A>(origin.row, Config::extents(params).row);
    origin.column = drawn_back<typename Config::B>(origin.column, Config::extents(params).column);
    return origin;
  }

  static bool is_side_by_side(const Position<Config::batch_axes>& origin) {
    return in_pairs && origin.bounds.is_side_by_side;
  }

  // TMA fills the rows outside a tensor slowly, so a tile that would pass the edge overlaps its neighbour
  // instead, wherever it does no harm to store an element twice. It starts at a multiple of
  // Side::overlap_unit; 0 forbids it.
  template <class Side>
  static int drawn_back(int start, unsigned extent) {
    if constexpr (Side::overlap_unit == 0)
      return start;
    else
      return min(
          start,
          max(static_cast<int>(divide_up(extent, Side::overlap_unit) * Side::overlap_unit) - Side::span, 0));
  }

  // The blocks with this one's rows of A, and those with its columns of B.
  static u16 same_row() {
    u16 mask = 0;
    for (int i = 0; i < Config::cluster_n; ++i) mask |= 1 << i * Config::cluster_m;
    return mask << (part() * tiles + row());
  }
  static u16 same_column() { return ((1 << Config::cluster_m) - 1) << (rank() - row()); }
};

// Side::scale_run neighbouring rows of A, or columns of B, share a block scale. 0: there are none.
template <class Side>
constexpr int scale_count = Side::scale_run == 0 ? 0 : Side::extent / Side::scale_run;

template <class Config>
struct GemmPipeline : Pipeline<Config::stages> {
  static constexpr int b_scales = scale_count<typename Config::B>;
  static constexpr int block_scales = divide_up(b_scales + scale_count<typename Config::A>, 2) * 2;
  static constexpr int stage_scales = Config::tile_k / promotion_depth * block_scales;
  // Warps that read scales, or pass over stages, do not move in step with the rest of their warpgroup.
  static constexpr int reader_threads =
      stage_scales > 0 || Config::group_form != GroupForm::none ? 32 : warpgroup_threads;

  // The scales of one promotion: those of B, and then those of A.
  float* scales_at(int slot, int block) { return scales + slot * stage_scales + block * block_scales; }

  alignas(8) float scales[greater(Config::stages * stage_scales, 2)];
};

template <class Config>
int steps_of(const Bounds& bounds) {
  return divide_up<unsigned>(bounds.k_end - bounds.k_begin, Config::tile_k);
}

// The first thing that every thread of a block does.
template <class Config>
void start_ring(const typename Config::Params& params, GemmPipeline<Config>& ring) {
  using Place = ClusterPlace<Config>;

  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.a);
    prefetch_tensor_map(params.b);
    if constexpr (Config::Epilogue::gemms > 1) prefetch_tensor_map(params.twin);
    constexpr int readers =
        Config::tile_m / Config::group_rows * warpgroup_threads / GemmPipeline<Config>::reader_threads;
    ring.init(Config::block_scales ? 1 + 32 : 1, readers * Place::tiles);
    fence_mbarrier_init();
  }
  __syncthreads();
  if constexpr (Place::tiles > 1) cluster_sync_relaxed<Place::blocks>();
}

}  // namespace kiln
