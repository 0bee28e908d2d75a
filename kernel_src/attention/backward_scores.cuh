// What the backward kernels compute for each score: P again, and the factors that take dP to dS.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/scores.cuh"
#include "ptx/global.cuh"

namespace kiln {

// For a warp's 16 resident rows, from `first_row` of the sequence, and one block of streamed columns.
template <class Config>
class BackwardScores {
 public:
  using Params = typename Config::Params;
  static constexpr bool has_places =
      Config::has_score_function || Config::has_mask_function || Config::has_dropout;

  explicit BackwardScores(const Params& params) : params_(params) {}
  // This form is needed only if `has_places`.
  BackwardScores(const Params& params, const BackwardWork& work, int head, int first_row, int first_column,
                 int lane = fresh_lane_index())
      : params_(params),
        fragment_(params, work.sequence, {head, head}, {first_row + fragment_row(lane, 0), 0}, first_column,
                  lane) {}

  template <int Count>
  void apply_mask(float (&s)[Count]) const {
    if constexpr (Config::has_mask_function) fragment_.apply_mask(params_, s);
  }

  // A function whose slope is 1 needs nothing kept for dS, so it can be applied before the masks, in place.
  template <int Count>
  void apply_additive_function(float (&s)[Count]) const {
    const float factor = Config::stages_bias ? 1 : params_.scale;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      s[i] = Config::evaluate(params_, fragment_.at(i), s[i] * factor).logit;
  }

  struct Probability {
    float p;
    float slope;  // of the score function
  };

  // `score` is capped, or -infinity where it is masked. `scale` is softmax_scale().
  template <bool IsFunctionApplied = false>
  Probability probability(int i, float score, float scale, float lse) const {
    // A large LSE is so coarse that P could overflow.
    const auto at_most_1 = [&](float logit) {
      return min_or_nan(fast_exp2(fmaf(logit, scale, -lse) * log2_e), 1);
    };
    if constexpr (Config::has_score_function && !IsFunctionApplied) {
      const ScoreResult result =
          Config::evaluate(params_, fragment_.at(i), score * capped_scale<Config>(params_, params_.scale));
      return score == -infinity() ? Probability{0, 0}
                                  : Probability{at_most_1(result.logit), result.slope};
    } else {
      return {at_most_1(score), 1};
    }
  }

  // The derivative of tanh, and 0 for a masked score.
  static float cap_slope(float score) {
    return Config::has_softcap ? __saturatef(fmaf(-score, score, 1)) : 1;
  }

  // Of P or dP.
  float after_dropout(int i, float x) const {
    if constexpr (Config::has_dropout) x = fragment_.is_kept(params_, i) ? x * params_.kept_scale : 0;
    return x;
  }

  // To the workspace's [batch, heads, queries, keys], which starts as 0. The rows are queries.
  void store_dbias(const BackwardWork& work, int i, float gradient) const {
    if constexpr (Config::writes_dbias) {
      const ScoreAt at = fragment_.at(i);
      const i64 row = (i64{at.batch[0]} * params_.heads + at.batch[1]) * params_.queries + at.row;
      store_if(at.row < work.rows.end && at.column < work.column_base + work.mask.keys,
               params_.dbias + row * params_.dbias_stride + at.column, gradient);
    }
  }

 private:
  const Params& params_;
  ScoreFragment<Config, Config::kv_resident> fragment_;
};

}  // namespace kiln
