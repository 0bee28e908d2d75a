// What the backward kernels compute for each score: P again, and the factors that take dP to dS.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/scores.cuh"
#include "ptx/global.cuh"

namespace kiln {

// Calls visit<IsCoarse>(), for a uniform `is_coarse`. The clamp would cost the whole kernel 3%, so only
// coarse blocks have it.
template <class Config>
void with_coarseness(int is_coarse, auto visit) {
  if (Config::has_score_function || __builtin_expect(is_coarse, 0)) {
    visit.template operator()<true>();
  } else {
    visit.template operator()<false>();
  }
}

// The RowStats of a thread's resident queries, which are 8 apart.
template <class Config, int Rows>
struct ThreadRowStats {
  ThreadRowStats() = default;
  ThreadRowStats(const typename Config::Params& params, const BackwardWork& work, int first_row) {
    if constexpr (!Config::kv_resident) {
      const auto* slots =
          reinterpret_cast<const RowStats<Config::slot_queries>*>(params.row_stats) + work.first_slot;
      const auto query = [&](int row) -> unsigned { return min(first_row + 8 * row, work.rows.end - 1); };
      const auto slot = [&](int row) -> auto& { return slots[query(row) / Config::slot_queries]; };
      is_coarse = __any_sync(full_mask, slot(0).is_coarse | slot(Rows - 1).is_coarse);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        lse[row] =
            slot(row).lse[query(row) % Config::slot_queries] * (is_coarse && !slot(row).is_coarse ? ln_2 : 1);
        delta[row] = slot(row).delta[query(row) % Config::slot_queries];
      }
    }
  }

  float lse[Rows] = {};
  float delta[Rows] = {};
  int is_coarse = 0;
};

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
    for (int i = 0; i < Count; ++i) s[i] = Config::evaluate(params_, fragment_.at(i), s[i] * factor).logit;
  }

  struct Probability {
    float p;
    float slope;  // of the score function
  };

  // `score` is capped, or -infinity where it is masked. `scale` is softmax_scale().
  template <bool IsCoarse, bool IsFunctionApplied = false>
  Probability probability(int i, float score, float scale, float lse) const {
    const auto at_most_1 = [&](float logit) {
      return min_or_nan(fast_exp2(fmaf(logit, scale, -lse) * log2_e), 1);
    };
    if constexpr (Config::has_score_function && !IsFunctionApplied) {
      const ScoreResult result =
          Config::evaluate(params_, fragment_.at(i), score * capped_scale<Config>(params_, params_.scale));
      return score == -infinity() ? Probability{0, 0} : Probability{at_most_1(result.logit), result.slope};
    } else {
      return {IsCoarse ? at_most_1(score) : fast_exp2(fmaf(score, scale * log2_e, -lse)), 1};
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
