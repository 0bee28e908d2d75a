// The epilogue of attention's forward pass: normalises a warp's 16 rows of O, and stores them and their LSE.
//
//   bool has_o, has_lse, has_sinks, has_o_amax, has_probability_amax, exact_row_max;
//   int o_vector = 8, value_columns = 128;  // elements in a store; value_size padded to 32
//   int value_slices = 1;  // warps that share 16 rows. Then value_columns is each one's share
//   bool columns_in_fours;  // as store_row takes them
//   auto* o(params, RowIndex), lse(params, RowIndex);  float value_scale(params, sequence, head);
#pragma once

#include "attention/scores.cuh"
#include "attention/spare_rows.cuh"
#include "attention/store_row.cuh"
#include "attention/work.cuh"
#include "tile/softmax.cuh"

namespace kiln {

template <class Config>
class AttentionEpilogue {
 public:
  using Params = typename Config::Params;
  using Accumulator = float[Config::value_columns / 2];

  AttentionEpilogue(const Params& params, int warp) : params_(params), warp_(warp) {}

  unsigned first_row() const { return 16 * warp_; }

  // Such rows are as if they had seen no key. Called by the first `Warps` warps of every block.
  template <int Warps>
  static void fill_spare_rows(const Params& params) {
    if constexpr (Config::packed_queries) {
      const SpareRows<Warps> spare(params.cu_seqlens_q, params.sequences, params.queries);
      if constexpr (Config::has_o) {
        spare.template fill<Config::value_size>(0, params.splits, params.heads, params.o_column_stride,
                                                [&](const RowIndex& at) { return Config::o(params, at); });
      }
      if constexpr (Config::has_lse) {
        spare.template fill<1>(-infinity(), params.splits, params.heads, 0,
                               [&](const RowIndex& at) { return Config::lse(params, at); });
      }
    }
  }

  void store(const Work& work, const auto& softmax, const Accumulator& o, int slice = 0) {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned tile_row = first_row() + fragment_row(lane, 2 * row);
      const int query = work.queries.first + tile_row % Config::tile_queries;
      const int head_in_pack = tile_row / Config::tile_queries;
      const bool is_live = query < work.queries.end && head_in_pack < Config::pack;
      const int head = work.head + min(head_in_pack, Config::pack - 1);
      const RowIndex at{work.split, Config::packed_queries ? 0 : work.sequence, work.query_base + query,
                        head};

      float sink = -infinity();
      if constexpr (Config::has_sinks) sink = work.split == 0 ? widen(params_.sinks[head]) : sink;
      const auto [inverse_sum, lse] = softmax.finish(
          row, softmax_scale<Config>(params_, Config::score_scale(params_, work.sequence, work.head)), sink);
      const float scale = inverse_sum * Config::value_scale(params_, work.sequence, head);

      if constexpr (Config::has_o) {
        constexpr int size = Config::value_size / Config::value_slices;
        store_row<size, Config::o_vector, Config::columns_in_fours>(
            Config::o(params_, at) + slice * size * params_.o_column_stride, is_live, lane, o, row, scale,
            params_.o_column_stride);
      }
      if constexpr (Config::has_lse) {
        if (is_live && lane % 4 == 0 && slice == 0)
          set_element(Config::lse(params_, at), lse * params_.lse_unit);
      }
      if constexpr (Config::has_probability_amax) {
        // row_max is exact, so the largest P is known.
        probability_amax_ = Amax::fold(probability_amax_, is_live ? inverse_sum * (1 << softmax.p_shift) : 0);
      }
      if constexpr (Config::has_o_amax) {
        float amax = 0;
#pragma unroll
        for (int i = 0; i < Config::value_columns / 4; ++i)
          amax = Amax::fold(amax, o[i / 2 * 4 + 2 * row + i % 2]);
        o_amax_ = Amax::fold(o_amax_, is_live ? amax * scale : 0);
      }
    }
  }

  // Each warp leaves its own maxima, for a later launch to reduce.
  void finish(unsigned place = blockIdx.x) const {
    const i64 slot = static_cast<i64>(place) * (Config::tile_m / 16) + warp_;
    const auto leave = [&](float* partials, float amax) {
      amax = fold_lanes<Amax>(amax);
      if (lane_index() == 0) partials[slot] = amax;
    };
    if constexpr (Config::has_o_amax) leave(params_.o_amax, o_amax_);
    if constexpr (Config::has_probability_amax) leave(params_.probability_amax, probability_amax_);
  }

 private:
  const Params& params_;
  int warp_;
  float o_amax_ = 0;
  float probability_amax_ = 0;
};

}  // namespace kiln
