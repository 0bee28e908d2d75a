// Takes a warp's 16 rows of S to logits: the softcap, the score function and the masks. And dropout.
//
//   bool has_softcap, has_window, scales_by_head;  float score_scale(params, sequence, head);
//   bool reads_score_scale;  // from a tensor, so it may have any sign
#pragma once

#include "attention/work.cuh"
#include "ptx/math.cuh"
#include "tile/softmax.cuh"

namespace kiln {

// `scale` is Config::score_scale. Afterwards S rises with the score, as masks and maxima need.
template <class Config>
void apply_softcap(const typename Config::Params& params, float scale, float (&s)[Config::tile_n / 2]) {
  if constexpr (Config::has_softcap) {
    const float inward = scale * params.inverse_softcap;
#pragma unroll
    for (int i = 0; i < Config::tile_n / 2; ++i) s[i] = fast_tanh(s[i] * inward);
  } else if constexpr (Config::reads_score_scale) {
    if (!__any_sync(full_mask, scale < 0)) return;
#pragma unroll
    for (int i = 0; i < Config::tile_n / 2; ++i) s[i] = -s[i];
  }
}

// The factor from that S to scores. If it were 0, a masked score would turn into NaN.
template <class Config>
float capped_scale(const typename Config::Params& params, float scale) {
  if constexpr (Config::has_softcap) scale = params.softcap;
  return Config::reads_score_scale ? max_or_nan(fabsf(scale), 1e-30f) : scale;
}

// The factor to logits from S, after its softcap and any score function.
template <class Config>
float softmax_scale(const typename Config::Params& params, float scale) {
  return Config::has_score_function ? 1 : capped_scale<Config>(params, scale);
}

// In all of these, the rows start at `first_row` of the tile.
template <class Config>
auto forward_fragment(const typename Config::Params& params, const Work& work, int block,
                      unsigned first_row) {
  const int lane = fresh_lane_index();
  int heads[2], queries[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const unsigned tile_row = first_row + fragment_row(lane, 2 * row);
    heads[row] = work.head + min(tile_row / Config::tile_queries, Config::pack - 1U);
    queries[row] = work.queries.first + tile_row % Config::tile_queries;
  }
  return ScoreFragment<Config, false, Config::tile_queries % 16 == 0>(params, work.sequence, heads, queries,
                                                                      block * Config::tile_n, lane);
}

// With no key, the functions' tensors may have no element to read. A staged bias has been added already, to
// scaled scores.
template <class Config>
void apply_score_function(const typename Config::Params& params, const Work& work, int block,
                          unsigned first_row, float scale, float (&s)[Config::tile_n / 2]) {
  if constexpr (Config::has_score_function) {
    if (work.mask.keys == 0) return;
    const auto fragment = forward_fragment<Config>(params, work, block, first_row);
    const float factor = Config::stages_bias ? 1 : capped_scale<Config>(params, scale);
#pragma unroll
    for (int i = 0; i < Config::tile_n / 2; ++i)
      s[i] = Config::evaluate(params, fragment.at(i), s[i] * factor).logit;
  }
}

template <class Config>
void mask_scores(const typename Config::Params& params, const Work& work, int block, unsigned first_row,
                 float (&s)[Config::tile_n / 2]) {
  if constexpr (Config::has_mask_function) {
    if (work.mask.keys > 0) forward_fragment<Config>(params, work, block, first_row).apply_mask(params, s);
  }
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

// P is in 16-bit pairs, and already part of row_sum. Config::value_scale makes up for what is dropped.
template <class Config>
void drop_probabilities(const typename Config::Params& params, const Work& work, int block,
                        unsigned first_row, u32 (&p)[Config::tile_n / 4]) {
  if constexpr (Config::has_dropout) {
    const auto fragment = forward_fragment<Config>(params, work, block, first_row);
#pragma unroll
    for (int i = 0; i < Config::tile_n / 4; ++i)
      p[i] &= (fragment.is_kept(params, 2 * i) ? 0xffff : 0) |
              (fragment.is_kept(params, 2 * i + 1) ? 0xffff0000 : 0);
  }
}

// All of the above in order, from S to P. Returns as OnlineSoftmax::update.
template <class Config>
bool softmax_of_block(const typename Config::Params& params, const Work& work, int block, unsigned first_row,
                      bool is_first, float (&s)[Config::tile_n / 2], OnlineSoftmax<Config>& softmax,
                      u32 (&p)[Config::tile_n / 4], float (&rescale)[2]) {
  const float scale = Config::score_scale(params, work.sequence, work.head);
  apply_softcap<Config>(params, scale, s);
  apply_score_function<Config>(params, work, block, first_row, scale, s);
  if (!uniform(work.unmasked_blocks.contains(block))) mask_scores<Config>(params, work, block, first_row, s);
  const bool rescales = softmax.update(s, softmax_scale<Config>(params, scale), is_first, p, rescale);
  drop_probabilities<Config>(params, work, block, first_row, p);
  return rescales;
}

}  // namespace kiln
