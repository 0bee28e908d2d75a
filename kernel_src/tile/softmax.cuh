// The online softmax of the two rows that a thread has in an accumulator, in base 2.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"
#include "tile/layout.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// Additive masks hold the lowest finite number, which would overflow in base 2. A row of nothing else must
// still have equal weights, and -infinity must stay.
inline float within_range(float logit) { return fmaxf(logit, fmaf(logit, 0.25f, -1e38f)); }

// P = 2^(S * scale - row_max), and any row_max that keeps P in range gives the same softmax. So rescaling is
// lazy: a block first uses the stale row_max, with no maximum taken. Only if P comes out too large is row_max
// updated and the block exponentiated again.
//
// With Config::exact_row_max, or with P in e4m3, row_max is updated in every block.
template <class Config>
struct OnlineSoftmax {
  static constexpr int count = Config::tile_n / 2;
  using Scores = float[count];
  // P, rounded in pairs: in 16 bits that is the layout of an MMA's A operand.
  using Probabilities = u32[count / 2];

  // The bound on a thread's P in one block, which keeps each within f16.
  static constexpr float largest_block_sum = 4096;
  // Finite, so that a masked score gives P = 0 and not NaN before the row has seen a key.
  static constexpr float lowest = -3e38f;
  // row_max is a rounded product, and S * scale in an fma is not rounded. Past this they differ by enough to
  // overflow P or to flush it, so such a row rounds each product too.
  static constexpr float largest_fused_logit = 1 << 20;
  // e4m3 has few binades, so a row's largest P is 2^p_shift, near the top of them.
  static constexpr bool is_fp8 = sizeof(typename Config::ElementP) == 1;
  static constexpr int p_shift = is_fp8 ? 8 : 0;
  static constexpr bool is_exact = Config::exact_row_max || is_fp8;

  // Returns whether a row_max may have changed in this warp. If so, O must be multiplied by `rescale`. A
  // row's bits never depend on another row. S may be overwritten.
  bool update(Scores& s, float scale, bool is_first, Probabilities& p, float (&rescale)[2]) {
    bool updates = is_first || is_exact;
    bool too_large[2] = {updates, updates};
    float block_sum[2];
#pragma unroll 1
    while (true) {
      Exponent exponents[2] = {{scale, row_max[0]}, {scale, row_max[1]}};
      if (updates) {
        update_row_max(s, scale, too_large, rescale);
        exponents[0].maximum = row_max[0];
        exponents[1].maximum = row_max[1];
        if (__any_sync(full_mask, is_huge(0) || is_huge(1))) subtract_from_huge_rows(s, exponents);
      }
      exponentiate(s, exponents, p, block_sum);
      // Otherwise the additions sink out of the loop, and all of the unrounded P stays in registers.
      fence_operand(block_sum);
      too_large[0] = block_sum[0] > largest_block_sum || is_huge(0);
      too_large[1] = block_sum[1] > largest_block_sum || is_huge(1);
      if (updates || !__any_sync(full_mask, too_large[0] || too_large[1])) break;
      updates = true;
    }
    row_sum[0] += block_sum[0];
    row_sum[1] += block_sum[1];
    return is_exact ? __any_sync(full_mask, rescale[0] != 1 || rescale[1] != 1) : updates;
  }

  struct Row {
    float inverse_sum;  // normalises P
    float lse;          // in base 2
  };

  // `sink` is a base-2 logit that joins the denominator, or -infinity.
  Row finish(int row, float sink) const {
    const float joint = fmaxf(row_max[row], sink);
    const float rescale = fast_exp2(row_max[row] - joint);
    const float total = fmaf(fold_lanes<Sum, 4>(row_sum[row]), rescale, fast_exp2(sink - joint + p_shift));
    return {total == 0 ? 0 : rescale * fast_reciprocal(total), joint + (fast_log2(total) - p_shift)};
  }

  float row_max[2] = {lowest, lowest};
  float row_sum[2] = {0, 0};  // of this thread's columns alone

 private:
  // A row that has seen no key counts as huge, which costs it only time.
  bool is_huge(int row) const { return fabsf(row_max[row]) > largest_fused_logit; }

  // A finite logit may overflow in base 2, so a row whose largest is past 2e38 takes a flatter line from
  // scores to logits. That keeps their order, and so P, which is then only 0 or 1.
  struct Line {
    float slope, offset;
  };
  static Line line_for(float largest, float scale) {
    const bool is_far = !Config::has_score_function && fabsf(largest) > 2e38f;
    return is_far ? Line{scale * 0.125f, largest < 0 ? -1.8e38f : 1.8e38f} : Line{scale, 0};
  }

  static float rounded_logit(float score, const Line& line) {
    return Config::has_score_function ? __fmul_rn(within_range(score), line.slope)
                                      : __fmaf_rn(score, line.slope, line.offset);
  }

  // Takes a row's scores to S * scale - maximum.
  struct Exponent {
    float scale, maximum;
  };

  void subtract_from_huge_rows(Scores& s, Exponent (&exponents)[2]) const {
    Line lines[2];
    float maxima[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      lines[row] = is_huge(row) ? line_for(row_max[row], exponents[row].scale) : Line{1, 0};
      maxima[row] = is_huge(row) ? row_max[row] : 0;
      exponents[row] = is_huge(row) ? Exponent{1, 0} : exponents[row];
    }
#pragma unroll
    for (int i = 0; i < count; ++i) s[i] = rounded_logit(s[i], lines[i / 2 % 2]) - maxima[i / 2 % 2];
  }

  void update_row_max(const Scores& s, float scale, const bool (&wanted)[2], float (&rescale)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {s[2 * row], s[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < count / 2; ++i) top[i % 2] = fmaxf(top[i % 2], s[i / 2 * 4 + 2 * row + i % 2]);
      const float largest = fold_lanes<Max, 4>(fmaxf(top[0], top[1]));
      const float maximum = rounded_logit(largest, line_for(largest * scale, scale));
      const bool updates = (__ballot_sync(full_mask, wanted[row]) >> (fresh_lane_index() & ~3) & 0xf) != 0;
      const float new_max = updates ? fmaxf(maximum, row_max[row]) : row_max[row];
      rescale[row] = fast_exp2(row_max[row] - new_max);
      row_max[row] = new_max;
      row_sum[row] *= rescale[row];
    }
  }

  static void exponentiate(const Scores& s, const Exponent (&exponents)[2], Probabilities& p,
                           float (&block_sum)[2]) {
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const int row = i / 2 % 2;
      const float offset = is_fp8 ? p_shift - exponents[row].maximum : -exponents[row].maximum;
      const float low = fast_exp2(fmaf(s[i], exponents[row].scale, offset));
      const float high = fast_exp2(fmaf(s[i + 1], exponents[row].scale, offset));
      block_sum[row] = (i < 4 ? low : block_sum[row] + low) + high;
      p[i / 2] = pack<typename Config::ElementP>(low, high);
    }
  }
};

}  // namespace kiln
