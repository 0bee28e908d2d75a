// Fills the ring of the Hopper products: one thread loads the operands with TMA, and a warp their block
// scales.
#pragma once

#include "gemm/sm90/stage.cuh"
#include "ptx/global.cuh"

namespace kiln {

// Used by one thread.
template <class Config>
class StageLoader {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  using Place = ClusterPlace<Config>;

  StageLoader(const Params& params, Stage<Config>* stages, Pipeline<Config::stages>& ring)
      : params_(params), stages_(stages), ring_(ring) {}

  // Loads the block's first tile. While the previous kernel still runs, constant operands start to fill the
  // ring, and the others start their way into L2.
  void load_first(const Origin& origin, int first_step, int end_step) {
    const int early = min(end_step - first_step, Config::stages);
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot) {
      ring_.full[slot].arrive_expect_tx(stage_bytes(origin));
      fetch<A::constant, B::constant>(origin, first_step + slot, slot);
    }
    const Origin extents = Config::extents(params_);
    prefetch<A>(origin, first_step, early, origin.column, extents.column, B::span * Config::cluster_n);
    prefetch<B>(origin, first_step, early, origin.row, extents.row, A::span * Config::cluster_m);
    pdl_wait();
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
      ring_.full[cursor_.stage].arrive_expect_tx(stage_bytes(origin));
      fetch<true, true>(origin, step, cursor_.stage);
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

  // L2 is what limits grouped products, so their rows come in pieces, and those past a group's end stay
  // behind.
  template <class Side>
  static int live_pieces(const Origin& origin) {
    if constexpr (Side::pieces == 1) return 1;
    const unsigned live_rows = min(max(origin.bounds.live_end - origin.row, 0), Side::span);
    return divide_up(live_rows, Side::span / Side::pieces);
  }

  int stage_bytes(const Origin& origin) const {
    return live_pieces<A>(origin) * OperandTile<Config, A>::fetched_bytes(params_) +
           OperandTile<Config, B>::fetched_bytes(params_);
  }

  template <bool LoadA, bool LoadB>
  void fetch(const Origin& origin, int step, int slot) {
    if constexpr (LoadA) fetch_operand(stages_[slot].a, origin, step, ring_.full[slot]);
    if constexpr (LoadB) fetch_operand(stages_[slot].b, origin, step, ring_.full[slot]);
  }

  template <class Side>
  void fetch_operand(OperandTile<Config, Side>& operand, const Origin& origin, int step, Mbarrier& landed) {
    if (Side::sharers > 1 && !Place::is_side_by_side(origin)) {
      const u16 blocks = is_same<Side, A> ? Place::same_row() : Place::same_column();
      each_box<Side>(
          origin, step, own_slice<Side>(), [&](const TensorMap& map, const auto& box, int index, int row) {
            tma_load_multicast<reuse<Side>>(operand.tile.box_address(index, row), map, box, landed, blocks);
          });
    } else {
#pragma unroll 1
      for (int slice = 0; slice < Side::sharers; ++slice) {
        each_box<Side>(origin, step, slice, [&](const TensorMap& map, const auto& box, int index, int row) {
          tma_load<reuse<Side>>(operand.tile.box_address(index, row), map, box, landed);
        });
      }
    }
  }

  template <class Side>
  static int own_slice() {
    return is_same<Side, A> ? Place::column() : Place::row();
  }

  // The clusters along the other axis all want these steps, so they share them out: a second prefetch of a
  // line costs L2 as much as a load.
  template <class Side>
  void prefetch(const Origin& origin, int first_step, int steps, unsigned place, unsigned extent, int span) {
    if constexpr (!Side::constant) {
#pragma unroll 1
      for (int step = place / span; step < steps; step += divide_up(extent, span)) {
        each_box<Side>(
            origin, first_step + step, own_slice<Side>(),
            [](const TensorMap& map, const auto& box, int, int) { tma_prefetch<reuse<Side>>(map, box); });
      }
    }
  }

  // The boxes of one block's slice of an operand, at one step of the depth.
  template <class Side, class Visit>
  void each_box(const Origin& origin, int step, int slice, Visit visit) const {
    using Operand = OperandTile<Config, Side>;
    const int outer = is_same<Side, A> ? origin.row : origin.column;
    const int depth = origin.bounds.k_begin + step * Config::tile_k;

#pragma unroll 1
    for (int piece = 0; piece < live_pieces<Side>(origin); ++piece) {
      const int first_row = slice * Side::slice_rows(params_) + piece * (Side::span / Side::pieces);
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
  }

  template <class Side>
  static constexpr Reuse reuse = Side::read_once ? Reuse::once : Reuse::normal;

  const Params& params_;
  Stage<Config>* stages_;
  Pipeline<Config::stages>& ring_;

  PipelineState<Config::stages> cursor_;
};

// Used by a whole warp. Scales may have any layout and alignment, so they go one at a time and not by TMA.
template <class Config>
class ScaleLoader {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;

  ScaleLoader(const Params& params, GemmPipeline<Config>& ring) : params_(params), ring_(ring) {}

  void load(const Origin& origin, int first_step, int end_step) {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      cursor_.wait_until_empty(ring_);
#pragma unroll
      for (int block = 0; block < Config::tile_k / promotion_depth; ++block) {
        const int depth = step * Config::tile_k + block * promotion_depth;
        float* scales = ring_.scales_at(cursor_.stage, block);
        fetch<typename Config::B>(scales, origin, origin.column, depth);
        fetch<typename Config::A>(scales + ring_.b_scales, origin, origin.row, depth);
      }
      if constexpr (Config::copies_scales) {
        ring_.full[cursor_.stage].arrive_after_cp_async();
      } else {
        ring_.full[cursor_.stage].arrive_if(true);
      }
      cursor_.advance();
    }
  }

  // Copies must not outlive the threads that started them.
  void drain() const { cp_async_wait_all(); }

 private:
  template <class Side>
  void fetch(float* scales, const Origin& origin, int first, int depth) const {
    if constexpr (Side::scale_run > 0) {
#pragma unroll 4
      for (int base = 0; base < scale_count<Side>; base += 32) {
        const int i = base + lane_index();
        if (i >= scale_count<Side>) break;
        const unsigned place = i * Side::scale_run;
        const auto* scale =
            Side::scale(params_, origin, place / Side::span, first + place % Side::span, depth);
        if constexpr (Config::copies_scales) {
          cp_async_padded<4>(shared_address(scales + i), scale, 4);
        } else {
          scales[i] = widen(*scale);
        }
      }
    }
  }

  const Params& params_;
  GemmPipeline<Config>& ring_;
  PipelineState<Config::stages> cursor_;
};

}  // namespace kiln
