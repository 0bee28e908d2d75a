// The online softmax of the two rows that a thread has in an accumulator, in base 2.
#pragma once

#include "tile/layout.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// A key's weight is 2^(score * scale - reference). The reference follows the row's largest score, less
// Config::boost, but only once that has outgrown it by Config::slack: most blocks then rescale nothing.
template <class Config>
struct OnlineSoftmax {
  // Finite, so that a masked score gives a weight of 0 and not NaN before the row has seen a key.
  static constexpr float lowest = -1e30f;

  // Turns scores into weights. Returns whether a reference moved in this warp; if so, what was accumulated
  // from earlier weights must be multiplied by `factor`.
  template <int Count>
  bool absorb(float (&scores)[Count], float scale, float (&factor)[2]) {
    constexpr float ceiling = Config::boost + Config::slack;
    float top[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row];
      float odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < Count; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      top[row] = fmaxf(even, odd);
    }
    const auto outgrows = [&](int row) { return fmaf(top[row], scale, -reference[row]) > ceiling; };
    const bool moves = __any_sync(whole_warp, outgrows(0) || outgrows(1));
    if (moves) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        top[row] = fold_lanes<Max, 4>(top[row]);
        const float moved = outgrows(row) ? fmaf(top[row], scale, -Config::boost) : reference[row];
        factor[row] = fast_exp2(reference[row] - moved);
        reference[row] = moved;
        sum[row] *= factor[row];
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float exponent = fmaf(scores[i], scale, -reference[i / 2 % 2]);
      scores[i] = Config::emulate > 0 && i % greater(Config::emulate, 1) == 1 ? polynomial_exp2(exponent)
                                                                              : fast_exp2(exponent);
      sum[i / 2 % 2] += scores[i];
    }
    return moves;
  }

  struct Row {
    float normaliser;  // turns weights into probabilities
    float log2_sum;
  };

  // `sink` is a base-2 logit that joins the denominator, or -infinity.
  Row finish(int row, float sink) const {
    const float joint = fmaxf(reference[row], sink);
    const float factor = fast_exp2(reference[row] - joint);
    const float total = fmaf(fold_lanes<Sum, 4>(sum[row]), factor, fast_exp2(sink - joint));
    return {total == 0 ? 0 : factor * fast_reciprocal(total), joint + fast_log2(total)};
  }

  static float polynomial_exp2(float x) {
    x = fmaxf(x, -127);
    const float shifted = __fadd_rn(x, 12582912.0f);
    const float f = __fsub_rn(x, __fsub_rn(shifted, 12582912.0f));
    const float p = fmaf(fmaf(fmaf(0.05500893f, f, 0.24221096f), f, 0.69328293f), f, 1.0f);
    return __int_as_float(__float_as_int(p) + (__float_as_int(shifted) << 23));
  }

  float reference[2] = {lowest, lowest};
  float sum[2] = {0, 0};  // of this thread's weights alone
};

}  // namespace kiln
