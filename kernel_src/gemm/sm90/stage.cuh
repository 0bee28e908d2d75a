// What the producer and the consumers of the Hopper GEMMs share: the pipeline, and the block's place in its
// cluster. A is the operand that takes wgmma's 64-row side.
//
// Besides an epilogue (tile/epilogue.cuh), their Config has, for example:
//
//   static constexpr int tile_m = 128, tile_n = 256, tile_k = 64, stages = 4;
//   static constexpr int consumers = 2, consumer_rows = 64;  // warpgroups, and each one's rows of a tile
//   static constexpr int cluster_m = 2, cluster_n = 1, split_k = 1;
//   static constexpr bool promotes = false;                    // FP8: partial sums move to f32
//   static constexpr int wgmma_n = 256, partial_sums = 0;      // FP8: their width, and how many are live
//   static constexpr bool block_scales = false, f32_scales = true;
//   static constexpr int scale_warps = 1;                      // that load them
//   static Position<batch_axes> extents(params);               // of A's rows by B's columns
//   struct A {                                                 // and likewise B
//     using Element = bf16;
//     static constexpr int extent = 128, span = 128;  // rows in a stage; of the result (half, if dual)
//     static constexpr int pieces = 1, sharers = 1;   // TMA boxes along the rows; blocks that multicast it
//     static constexpr int batched = 0b0;             // as in tile/box.cuh
//     static constexpr int scale_run = 0, overlap_unit = 1;  // see scale_count and shifted_inside
//     static constexpr bool transposed = false, constant = false, evict_first = false;
//     static constexpr bool scales_in_fours = false;  // four along K can be loaded at once
//     static const TensorMap& map(params, int dual, int outer);   // of a concat, the part that has `outer`
//     static int part_start(int outer);
//     static int slice_rows(params);                              // of a box
//     static auto scale(params, at, int dual, int outer, int k);  // a pointer, if it has block scales
//   };
//
// Params has the tensor maps `a`, `b` and any `dual`, the sizes `k` and `raster_group`, and for flexible
// tiles `width`.
#pragma once

#include "ptx/thread.cuh"
#include "tile/box.cuh"
#include "tile/groups.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// Tensor cores add FP8 products with about 14 bits. After this much of K, the sum is scaled and promoted to
// f32.
constexpr int promotion_k = 128;

// One operand's part of a stage: Side::extent rows of A, or columns of B, by tile_k. For a dual GEMM it holds
// Side::span of the first weights, and then as many of the second.
template <class Config, class Side>
struct OperandTile {
  using Tile = Choose<Side::transposed, SharedTile<typename Side::Element, Config::tile_k, Side::extent>,
                      SharedTile<typename Side::Element, Side::extent, Config::tile_k>>;
  static constexpr int duals = Side::extent / Side::span;
  static constexpr int dual_boxes = Side::transposed ? Tile::boxes / duals : Tile::boxes;

  // The blocks that share an operand each fetch a slice of its rows for all of them. TMA fills a row outside
  // a tensor slowly (about 10 ns on an H100), so the slices of a short operand are short too. The rest of the
  // tile then holds anything, and yields results that are never stored.
  static int fetched_bytes(const typename Config::Params& params) {
    return Side::slice_rows(params) * Side::sharers * duals * dual_boxes * 128;
  }

  static constexpr u32 step_to(int outer, int k) {
    return Side::transposed ? Tile::step_to(k, outer) : Tile::step_to(outer, k);
  }

  Tile tile;
};

template <class Config>
struct Stage {
  OperandTile<Config, typename Config::A> a;
  OperandTile<Config, typename Config::B> b;
};

// A cluster is cluster_m x cluster_n neighbouring tiles, times the blocks that split their K.
template <class Config>
struct ClusterPlace {
  static constexpr int tiles = Config::cluster_m * Config::cluster_n;
  static constexpr int blocks = tiles * Config::split_k;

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
                         in_pairs>(params, Config::extents(params), params.raster_group);
  }

  template <class Schedule>
  static auto own_tile(const typename Config::Params& params, const Schedule& schedule, unsigned index) {
    auto origin = unshifted_tile(params, schedule, index);
    origin.row = shifted_inside<typename Config::A>(origin.row, Config::A::span, Config::extents(params).row);
    origin.column =
        shifted_inside<typename Config::B>(origin.column, width(params), Config::extents(params).column);
    return origin;
  }

  // Whether a consumer's rows hold any result that lies inside the matrix, and that no other tile computes.
  template <class Schedule>
  static bool has_own_results(const typename Config::Params& params, const Schedule& schedule, unsigned index,
                              int first_row) {
    const auto place = unshifted_tile(params, schedule, index), extents = Config::extents(params);
    const int top = own_tile(params, schedule, index).row + first_row;
    return place.column < extents.column &&
           max(top, place.row) < min(top + Config::consumer_rows, extents.row);
  }

  // The columns of a tile that are in use. Flexible tiles share the result's columns evenly.
  static int width(const typename Config::Params& params) {
    if constexpr (requires { params.width; }) {
      return params.width;
    } else {
      return Config::B::span;
    }
  }

  template <class Schedule>
  static auto unshifted_tile(const typename Config::Params& params, const Schedule& schedule,
                             unsigned index) {
    auto origin = schedule[index].moved(0, column() * Config::B::span);
    if constexpr (requires { params.width; }) origin.column = origin.column / Config::B::span * params.width;
    return is_side_by_side(origin) ? origin.moved(0, row() * Config::B::span)
                                   : origin.moved(row() * Config::A::span, 0);
  }

  static bool is_side_by_side(const Position<Config::batch_axes>& origin) {
    return in_pairs && origin.bounds.is_side_by_side;
  }

  // TMA fills the rows outside a tensor slowly, so a tile that would pass the edge overlaps its neighbour
  // instead, wherever it does no harm to store an element twice. It starts at a multiple of
  // Side::overlap_unit; 0 forbids it.
  template <class Side>
  static int shifted_inside(int start, int span, unsigned extent) {
    if constexpr (Side::overlap_unit == 0)
      return start;
    else
      return min(start,
                 max(static_cast<int>(divide_up(extent, Side::overlap_unit) * Side::overlap_unit) - span, 0));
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
  static constexpr int stage_scales = Config::tile_k / promotion_k * block_scales;
  static constexpr bool scales_in_fours = Config::A::scales_in_fours || Config::B::scales_in_fours;
  // One for each thread's copies, and one for each warp's stores.
  static constexpr int scale_warps = Config::scale_warps,
                       scale_arrivals = scale_warps * (32 + scales_in_fours);
  // Warps that read scales, or pass over stages, do not move in step with the rest of their warpgroup.
  static constexpr int reader_threads =
      stage_scales > 0 || Config::group_form != GroupForm::none ? 32 : warpgroup_threads;

  // The scales of one promotion: those of B, and then those of A.
  float* scales_at(int stage, int block) { return scales + stage * stage_scales + block * block_scales; }

  alignas(8) float scales[greater(Config::stages * stage_scales, 2)];
};

template <class Config>
int steps_of(const Bounds& bounds) {
  return divide_up<unsigned>(bounds.k_end - bounds.k_begin, Config::tile_k);
}

// Every thread of the block calls this first.
template <class Config, class StagePipeline>
void init_pipeline(const typename Config::Params& params, StagePipeline& pipeline) {
  using Place = ClusterPlace<Config>;

  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.a);
    prefetch_tensor_map(params.b);
    if constexpr (Config::Epilogue::gemms > 1) prefetch_tensor_map(params.dual);
    constexpr int readers =
        Config::tile_m / Config::consumer_rows * warpgroup_threads / StagePipeline::reader_threads;
    pipeline.init(1 + (Config::block_scales ? StagePipeline::scale_arrivals : 0),
                  readers * (Config::cluster_m + Config::cluster_n - 1));
    fence_mbarrier_init();
  }
  __syncthreads();
  if constexpr (Place::tiles > 1) cluster_sync_relaxed<Place::blocks>();
}

}  // namespace kiln
