// The producer of the Hopper GEMMs: one thread loads the operands with TMA.
#pragma once

#include "gemm/sm90/stage.cuh"

namespace kiln {

// Used by one thread.
template <class Config>
class Producer {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  using Place = ClusterPlace<Config>;

  Producer(const Params& params, Stage<Config>* stages, Pipeline<Config::stages>& pipeline)
      : params_(params), stages_(stages), pipeline_(pipeline) {}

  // Loads the block's first tile. Before pdl_wait(), constant operands start to fill the pipeline, and the
  // others are prefetched into L2.
  void load_first(const Origin& origin, int first_step, int end_step) {
    const int early = min(end_step - first_step, Config::stages);
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage) {
      pipeline_.full[stage].arrive_expect_tx(stage_bytes(origin));
      fetch<A::constant, B::constant>(origin, first_step + stage, stage);
    }
    const Origin extents = Config::extents(params_);
    prefetch<A>(origin, first_step, early, origin.column, extents.column, B::span * Config::cluster_n);
    prefetch<B>(origin, first_step, early, origin.row, extents.row, A::span * Config::cluster_m);
    pdl_wait();
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage)
      fetch<!A::constant, !B::constant>(origin, first_step + stage, stage);
    state_.skip(early);
    load(origin, first_step + early, end_step);
  }

  void load(const Origin& origin, int first_step, int end_step) {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      state_.wait_until_empty(pipeline_);
      pipeline_.full[state_.stage].arrive_expect_tx(stage_bytes(origin));
      fetch<true, true>(origin, step, state_.stage);
      state_.advance();
    }
  }

  // A block must outlive the arrivals that the rest of its cluster makes on its barriers.
  void finish() {
    if constexpr (Place::tiles > 1) drain();
  }

  void drain() { state_.drain(pipeline_); }

 private:
  using A = typename Config::A;
  using B = typename Config::B;

  // Grouped GEMMs are bound by L2, so their rows are loaded in pieces, and those past a group's end are
  // skipped.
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
  void fetch(const Origin& origin, int step, int stage) {
    if constexpr (LoadA) fetch_operand(stages_[stage].a, origin, step, pipeline_.full[stage]);
    if constexpr (LoadB) fetch_operand(stages_[stage].b, origin, step, pipeline_.full[stage]);
  }

  template <class Side>
  void fetch_operand(OperandTile<Config, Side>& operand, const Origin& origin, int step, Mbarrier& full) {
    if (Side::sharers > 1 && !Place::is_side_by_side(origin)) {
      const u16 blocks = is_same<Side, A> ? Place::same_row() : Place::same_column();
      each_box<Side>(
          origin, step, own_slice<Side>(), [&](const TensorMap& map, const auto& box, int index, int row) {
            tma_load_multicast<reuse<Side>>(operand.tile.box_address(index, row), map, box, full, blocks);
          });
    } else {
#pragma unroll 1
      for (int slice = 0; slice < Side::sharers; ++slice) {
        each_box<Side>(origin, step, slice, [&](const TensorMap& map, const auto& box, int index, int row) {
          tma_load<reuse<Side>>(operand.tile.box_address(index, row), map, box, full);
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

  // The boxes of one block's slice of an operand, at one step of K.
  template <class Side, class Visit>
  void each_box(const Origin& origin, int step, int slice, Visit visit) const {
    using Operand = OperandTile<Config, Side>;
    const int start = is_same<Side, A> ? origin.row : origin.column;
    const int outer = start - Side::part_start(start);
    const int k = origin.bounds.k_begin + step * Config::tile_k;

#pragma unroll 1
    for (int piece = 0; piece < live_pieces<Side>(origin); ++piece) {
      const int first_row = slice * Side::slice_rows(params_) + piece * (Side::span / Side::pieces);
      const auto box = box_at<Side::batched>(origin, (Side::transposed ? k : outer) + first_row,
                                             Side::transposed ? outer : k);
#pragma unroll
      for (int dual = 0; dual < Operand::duals; ++dual) {
#pragma unroll
        for (int i = 0; i < Operand::dual_boxes; ++i) {
          visit(Side::map(params_, dual, start), box.moved(i * Operand::Tile::box_columns),
                Side::transposed ? dual * Operand::dual_boxes + i : i,
                Side::transposed ? first_row : dual * Side::span + first_row);
        }
      }
    }
  }

  template <class Side>
  static constexpr Reuse reuse = Side::evict_first ? Reuse::once : Reuse::normal;

  const Params& params_;
  Stage<Config>* stages_;
  Pipeline<Config::stages>& pipeline_;

  PipelineState<Config::stages> state_;
};

// The producers of a persistent kernel. Place deals out the tiles, as ClusterPlace does.
template <class Config, class Place, class Schedule, class AnyProducer>
void load_tiles_from(const typename Config::Params& params, unsigned tile, Schedule& schedule,
                     AnyProducer& producer) {
  for (; schedule.reaches(tile); tile += Place::count()) {
    const auto origin = Place::own_tile(params, schedule, tile);
    producer.load(origin, 0, steps_of<Config>(origin.bounds));
  }
}

template <class Config, class Place, class AnyProducer>
void load_all_tiles(const typename Config::Params& params, AnyProducer& producer) {
  auto schedule = Place::schedule(params);
  unsigned tile = Place::index();
  if constexpr (Config::group_form != GroupForm::none) {
    pdl_wait();
  } else {
    const auto origin = Place::own_tile(params, schedule, tile);
    producer.load_first(origin, 0, steps_of<Config>(origin.bounds));
    tile += Place::count();
  }
  load_tiles_from<Config, Place>(params, tile, schedule, producer);
  pdl_launch_dependents();
}

template <class Config, class Place, class AnyProducer>
void load_all_scales(const typename Config::Params& params, AnyProducer producer) {
  auto schedule = Place::schedule(params);
  pdl_wait();
  load_tiles_from<Config, Place>(params, Place::index(), schedule, producer);
  producer.finish();
}

}  // namespace kiln
