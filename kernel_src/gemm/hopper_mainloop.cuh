// The main loop of the Hopper products: one thread feeds a ring of stages with TMA, and warpgroups multiply
// them with wgmma. A is the operand that takes wgmma's 64-row side.
#pragma once

#include "ptx/thread.cuh"
#include "tile/box.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// One operand's part of a stage: Side::extent rows of A, or columns of B, by tile_k. For twin products it
// holds Side::span of one's operand, and then the same of the other's.
template <class Config, class Side>
struct OperandTile {
  using Tile = Choose<Side::transposed, SharedTile<typename Config::Element, Config::tile_k, Side::extent>,
                      SharedTile<typename Config::Element, Side::extent, Config::tile_k>>;
  // The blocks that share an operand each fetch a slice of its rows for all of them.
  static constexpr int twins = Side::extent / Side::span;
  static constexpr int slice_rows = (Side::transposed ? Config::tile_k : Side::span) / Side::sharers;
  static constexpr int twin_boxes = Side::transposed ? Tile::boxes / twins : Tile::boxes;
  static_assert(slice_rows % 8 == 0);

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
  using Schedule = TileSchedule<Config::A::span * Config::cluster_m, Config::B::span * Config::cluster_n,
                                Config::batch_axes>;

  static int rank() { return blockIdx.x % blocks; }
  static int row() { return rank() % Config::cluster_m; }
  static int column() { return rank() % tiles / Config::cluster_m; }
  static int part() { return rank() / tiles; }
  static unsigned index() { return blockIdx.x / blocks; }
  static unsigned count() { return gridDim.x / blocks; }

  static auto own_tile(const Schedule& schedule, unsigned index) {
    return schedule[index].moved(row() * Config::A::span, column() * Config::B::span);
  }

  // The blocks with this one's rows of A, and those with its columns of B.
  static u16 same_row() {
    u16 mask = 0;
    for (int i = 0; i < Config::cluster_n; ++i) mask |= 1 << i * Config::cluster_m;
    return mask << (part() * tiles + row());
  }
  static u16 same_column() { return ((1 << Config::cluster_m) - 1) << (rank() - row()); }
};

// Fills the ring. Used by one thread.
template <class Config>
class StageLoader {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  using Place = ClusterPlace<Config>;

  StageLoader(const Params& params, Stage<Config>* stages, Ring<Config::stages>& ring)
      : params_(params), stages_(stages), ring_(ring) {}

  // Loads the block's first tile. While the previous kernel still runs, constant operands start to fill the
  // ring, and the others start their way into L2.
  void load_first(const Origin& origin, int first_step, int end_step) {
    const int early = min(end_step - first_step, Config::stages);
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot) {
      ring_.full[slot].arrive_expecting(sizeof(Stage<Config>));
      fetch<A::constant, B::constant>(origin, first_step + slot, slot);
    }
    const Origin extents = Config::extents(params_);
    prefetch<A>(origin, first_step, early, origin.column, extents.column, B::span * Config::cluster_n);
    prefetch<B>(origin, first_step, early, origin.row, extents.row, A::span * Config::cluster_m);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot)
      fetch<!A::constant, !B::constant>(origin, first_step + slot, slot);
    cursor_.skip(early);
    load(origin, first_step + early, end_step);
  }

  void load(const Origin& origin, int first_step, int end_step) {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      cursor_.wait_until_empty(ring_);
      ring_.full[cursor_.slot].arrive_expecting(sizeof(Stage<Config>));
      fetch<true, true>(origin, step, cursor_.slot);
      cursor_.advance();
    }
  }

  // A block must outlive the arrivals that the rest of its cluster makes on its barriers.
  void drain() {
    if constexpr (Place::tiles > 1) {
      for (int slot = 0; slot < Config::stages; ++slot) {
        cursor_.wait_until_empty(ring_);
        cursor_.advance();
      }
    }
  }

 private:
  using A = typename Config::A;
  using B = typename Config::B;

  template <bool LoadA, bool LoadB>
  void fetch(const Origin& origin, int step, int slot) {
    if constexpr (LoadA) fetch_operand(stages_[slot].a, origin, step, ring_.full[slot]);
    if constexpr (LoadB) fetch_operand(stages_[slot].b, origin, step, ring_.full[slot]);
  }

  template <class Side>
  void fetch_operand(OperandTile<Config, Side>& operand, const Origin& origin, int step, Barrier& landed) {
    each_box<Side>(origin, step, [&](const TensorMap& map, const auto& box, int index, int first_row) {
      const u32 destination = operand.tile.box_address(index, first_row);
      if constexpr (Side::sharers > 1) {
        multicast_box<reuse<Side>>(destination, map, box, landed,
                                   is_same<Side, A> ? Place::same_row() : Place::same_column());
      } else {
        load_box<reuse<Side>>(destination, map, box, landed);
      }
    });
  }

  // The clusters along the other axis all want these steps, so they share them out: a second prefetch of a
  // line costs L2 as much as a load.
  template <class Side>
  void prefetch(const Origin& origin, int first_step, int steps, unsigned place, unsigned extent, int span) {
    if constexpr (!Side::constant) {
#pragma unroll 1
      for (int step = place / span; step < steps; step += divide_up(extent, span)) {
        each_box<Side>(origin, first_step + step, [](const TensorMap& map, const auto& box, int, int) {
          prefetch_box<reuse<Side>>(map, box);
        });
      }
    }
  }

  // The boxes of this block's slice of an operand, at one step of the depth.
  template <class Side, class Visit>
  void each_box(const Origin& origin, int step, Visit visit) const {
    using Operand = OperandTile<Config, Side>;
    constexpr bool is_a = is_same<Side, A>;
    const int outer = is_a ? origin.row : origin.column;
    const int depth = step * Config::tile_k;
    const int first_row = (is_a ? Place::column() : Place::row()) * Operand::slice_rows;
    const auto box = box_at<Side::batched>(origin, (Side::transposed ? depth : outer) + first_row,
                                           Side::transposed ? outer : depth);
#pragma unroll
    for (int twin = 0; twin < Operand::twins; ++twin) {
#pragma unroll
      for (int i = 0; i < Operand::twin_boxes; ++i) {
        visit(Side::map(params_, twin), box.moved(i * Operand::Tile::box_columns),
              Side::transposed ? twin * Operand::twin_boxes + i : i,
              Side::transposed ? first_row : twin * Side::span + first_row);
      }
    }
  }

  template <class Side>
  static constexpr Reuse reuse = Side::read_once ? Reuse::once : Reuse::normal;

  const Params& params_;
  Stage<Config>* stages_;
  Ring<Config::stages>& ring_;
  RingCursor<Config::stages> cursor_;
};

// Empties the ring into the accumulators of one warpgroup, which owns Config::group_rows rows of a tile.
template <class Config>
class StageMultiplier {
 public:
  static constexpr int slabs = Config::group_rows / 64;
  using Accumulators = float[slabs][Config::tile_n / 2];
  using Place = ClusterPlace<Config>;

  StageMultiplier(const Stage<Config>* stages, Ring<Config::stages>& ring, int first_row)
      : stages_(stages), ring_(ring), first_row_(first_row) {}

  // Issues the products of `steps` stages, at least one. finish() waits for the last.
  void multiply(Accumulators& sum, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      cursor_.wait_until_full(ring_);
      multiply_stage(sum, stages_[cursor_.slot], step > 0);
      // The previous product has finished reading its stage once only this one is pending.
      wgmma_wait<1>();
      if (step > 0) release();
      unreleased_ = cursor_.slot;
      cursor_.advance();
    }
  }

  void finish(Accumulators& sum) {
    wgmma_wait<0>();
    pin(sum);
    release();
  }

  // Passes over stages that another warpgroup takes.
  void skip(int steps) { cursor_.skip(steps); }

 private:
  void multiply_stage(Accumulators& sum, const Stage<Config>& stage, bool accumulate) const {
    using Element = typename Config::Element;
    const u64 a = stage.a.tile.descriptor() + first_row_ / 64 * stage.a.step_to(64, 0);
    const u64 b = stage.b.tile.descriptor();
    pin(sum);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < Config::tile_k; depth += wgmma_depth<Element>) {
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        Wgmma<Element, Config::tile_n>::template multiply<Config::A::transposed, Config::B::transposed>(
            sum[slab], a + stage.a.step_to(64 * slab, depth), b + stage.b.step_to(0, depth),
            accumulate || depth > 0);
      }
    }
    wgmma_commit();
  }

  // Tells every loader that writes to this block's stages.
  void release() const {
    const int thread = threadIdx.x % warpgroup_threads;
    if constexpr (Place::tiles == 1) {
      ring_.empty[unreleased_].arrive_if(thread == 0);
    } else {
      if (thread < Place::tiles)
        ring_.empty[unreleased_].arrive_in_block(Place::part() * Place::tiles + thread);
    }
  }

  const Stage<Config>* stages_;
  Ring<Config::stages>& ring_;
  RingCursor<Config::stages> cursor_;
  int first_row_;
  int unreleased_ = 0;
};

// The first thing that every thread of a block does.
template <class Config>
void start_ring(const typename Config::Params& params, Ring<Config::stages>& ring) {
  using Place = ClusterPlace<Config>;

  if (threadIdx.x == 0) {
    prefetch_map(params.a);
    prefetch_map(params.b);
    if constexpr (Config::Epilogue::products > 1) prefetch_map(params.twin);
    ring.init(1, Config::tile_m / Config::group_rows * Place::tiles);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (Place::tiles > 1) cluster_meet<Place::blocks>();
}

}  // namespace kiln
