// The order in which the mma.sync backward kernel visits a tile's blocks of columns, and how it loads them.
#pragma once

#include "attention/sm80/backward_shared.cuh"
#include "attention/sm80/tile_copy.cuh"

namespace kiln {

// A block of columns, of one of the tile's query heads.
struct BackwardStep {
  int head;
  int block;
  int stage;
};

// The first half of a block's threads load.
template <class Config>
class BackwardStream {
 public:
  using Params = typename Config::Params;
  using Shared = MmaBackwardShared<Config>;
  using Step = BackwardStep;

  BackwardStream(const Params& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  Step first_step() const { return {work_.blocks.empty() ? params_.tile_heads : 0, work_.blocks.first, 0}; }
  bool is_live(Step step) const { return step.head < params_.tile_heads; }
  Step after(Step step) const {
    const bool is_last = step.block + 1 == work_.blocks.end;
    return {step.head + is_last, is_last ? work_.blocks.first : step.block + 1, step.stage ^ 1};
  }
  i64 slot_of(Step step) const { return work_.first_slot + step.head * params_.head_slots + step.block; }

  void load_held() const {
    load_side<holds_keys>(shared_.held, 0, work_.row_base + work_.rows.first,
                          work_.rows.end - work_.rows.first);
  }

  void load_streamed(Step step) const {
    const int first = step.block * Config::tile_n;
    load_side<!holds_keys>(shared_.streamed[step.stage], step.head, work_.column_base + first,
                           work_.mask.keys - first);
    constexpr int floats = 2 * Config::tile_n;
    if (holds_keys && threadIdx.x < floats / 4) {
      cp_async_or_zero(shared_address(&shared_.statistics[step.stage]) + 16 * threadIdx.x,
                       params_.statistics + slot_of(step) * floats + 4 * threadIdx.x, true);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool holds_keys = Config::holds_keys;

  template <bool OfKeys>
  void load_side(auto& side, int head, int token, int count) const {
    const RowIndex at{0, work_.batch, token, OfKeys ? work_.key_head : work_.head + head};
    if constexpr (OfKeys) {
      load_rows<Config::head_size, Config::k_vector>(side.scoring, Config::k(params_, at),
                                                     params_.k_token_stride, params_.k_column_stride, count);
      load_rows<Config::value_size, Config::v_vector>(side.valued, Config::v(params_, at),
                                                      params_.v_token_stride, params_.v_column_stride, count);
    } else {
      load_rows<Config::head_size, Config::q_vector>(side.scoring, Config::q(params_, at),
                                                     params_.q_token_stride, params_.q_column_stride, count);
      load_rows<Config::value_size, Config::d_o_vector>(
          side.valued, Config::d_o(params_, at), params_.d_o_token_stride, params_.d_o_column_stride, count);
    }
  }

  // Rows past `count` become zeros.
  template <int HeadSize, int Vector, class Tile>
  static void load_rows(Tile& tile, const Element* first, i64 token_stride, i64 column_stride, int count) {
    using Copy = TileCopy<Element, Tile, Config::threads / 2, HeadSize, Vector>;
    const Element* next =
        Copy::moved(first + Copy::first_row() * token_stride, Copy::first_column(), column_stride);
    Copy::start(tile, column_stride, [&](int pass) {
      fence_operand(next);
      const typename Copy::Source source{next, pass * Copy::down < count - Copy::first_row()};
      next += Copy::down * token_stride;
      return source;
    });
  }

  const Params& params_;
  Shared& shared_;
  const BackwardWork& work_;
};

}  // namespace kiln
