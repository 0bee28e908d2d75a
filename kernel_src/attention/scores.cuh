// Applies the softcap and the mask to a warp's 16 rows of S.
//
//   bool has_softcap, has_window;  float score_scale(params);
#pragma once

#include "attention/work.cuh"
#include "ptx/math.cuh"

namespace kiln {

// `scale` is Config::score_scale.
template <class Config>
void apply_softcap(const typename Config::Params& params, float scale, float (&s)[Config::tile_n / 2]) {
  if constexpr (Config::has_softcap) {
    const float inward = scale * params.inverse_softcap;
#pragma unroll
    for (int i = 0; i < Config::tile_n / 2; ++i) s[i] = fast_tanh(s[i] * inward);
  }
}

// The factor from S, capped or not, to base-2 logits.
template <class Config>
float softmax_scale_log2(const typename Config::Params& params, float scale) {
  if constexpr (Config::has_softcap) scale = params.softcap;
  return scale * log2_e;
}

// The rows start at `first_row` of the tile.
template <class Config>
void mask_scores(const Work& work, int block, unsigned first_row, float (&s)[Config::tile_n / 2]) {
  const int lane = fresh_lane_index();
  const int first_key = block * Config::tile_n + fragment_column(lane, 0);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Interval visible = work.mask.visible(
        work.queries.first + (first_row + fragment_row(lane, 2 * row)) % Config::tile_queries);
    const Interval columns{visible.first - first_key, visible.end - first_key};
#pragma unroll
    for (int pair = 0; pair < Config::tile_n / 4; ++pair) {
      const int i = pair / 2 * 4 + 2 * row + pair % 2;
      const int column = fragment_column(0, i);
      if (column >= columns.end || (Config::has_window && column < columns.first)) s[i] = -infinity();
    }
  }
}

}  // namespace kiln
