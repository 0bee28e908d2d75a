// The shared memory of the mma.sync backward kernel, and the loads of its resident and streamed operands.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/sm80/tile_copy.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

// The rows of S are resident and its columns streamed: keys and queries, or the reverse.
template <class Config>
struct MmaBackwardShared {
  static constexpr int rows = 64 * Config::m_tiles;
  static constexpr int columns = Config::tile_n;

  // The columns past a head's size hold zeros.
  template <int Rows, int HeadSize>
  using Tile = SharedTile<typename Config::Element, Rows, divide_up(HeadSize, 64) * 64>;

  template <int Rows>
  struct Side {
    Tile<Rows, Config::head_size> qk;    // Q or K
    Tile<Rows, Config::value_size> vdo;  // dO or V
  };

  // 16 x 16 of P or dS, as the A operand that a warp has in registers.
  struct Fragment {
    u32 words[128];
  };

  Side<rows> resident;
  Side<columns> streamed[2];
  // P, with each lane's four registers together; then, where dQ is added here, dS with each register's 32
  // lanes together, which is how ldmatrix reads an 8 x 8 matrix.
  Fragment fragments[Config::adds_dq ? 2 : 1][rows / 16][columns / 16];
  RowStats<columns> row_stats[2];  // of streamed queries
  BackwardWork work;               // here, it takes no registers from the main loop
};

// A block of columns, of one of the tile's query heads.
struct BackwardStep {
  int head;
  int block;
  int stage;
};

// The first half of a block's threads load.
template <class Config>
class BackwardLoader {
 public:
  using Params = typename Config::Params;
  using Shared = MmaBackwardShared<Config>;
  using Step = BackwardStep;

  BackwardLoader(const Params& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  Step first_step() const { return {work_.blocks.empty() ? work_.heads : 0, work_.blocks.first, 0}; }
  bool is_live(Step step) const { return step.head < work_.heads; }
  Step after(Step step) const {
    const bool is_last = step.block + 1 == work_.blocks.end;
    return {step.head + is_last, is_last ? work_.blocks.first : step.block + 1, step.stage ^ 1};
  }
  i64 slot_of(Step step) const { return work_.first_slot + step.head * params_.head_slots + step.block; }

  void load_resident() const {
    load_side<kv_resident>(shared_.resident, 0, work_.row_base + work_.rows.first,
                           work_.rows.end - work_.rows.first);
  }

  void load_streamed(Step step) const {
    const int first = step.block * Config::tile_n;
    load_side<!kv_resident>(shared_.streamed[step.stage], step.head, work_.column_base + first,
                            work_.mask.keys - first);
    constexpr int floats = sizeof(RowStats<Config::tile_n>) / 4;
    if (kv_resident && threadIdx.x < floats / 4) {
      cp_async_or_zero(shared_address(&shared_.row_stats[step.stage]) + 16 * threadIdx.x,
                       params_.row_stats + slot_of(step) * floats + 4 * threadIdx.x, true);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool kv_resident = Config::kv_resident;

  template <bool OfKeys>
  void load_side(auto& side, int head, int token, int count) const {
    const RowIndex at{0, batch_of<Config>(work_), token, OfKeys ? work_.key_head : work_.head + head};
    if constexpr (OfKeys) {
      load_rows<Config::head_size, Config::k_vector>(side.qk, Config::k(params_, at), params_.k_token_stride,
                                                     params_.k_column_stride, count);
      load_rows<Config::value_size, Config::v_vector>(side.vdo, Config::v(params_, at),
                                                      params_.v_token_stride, params_.v_column_stride, count);
    } else {
      load_rows<Config::head_size, Config::q_vector>(side.qk, Config::q(params_, at), params_.q_token_stride,
                                                     params_.q_column_stride, count);
      load_rows<Config::value_size, Config::d_o_vector>(
          side.vdo, Config::d_o(params_, at), params_.d_o_token_stride, params_.d_o_column_stride, count);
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
