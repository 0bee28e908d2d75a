// The online softmax of the two rows that a thread has in an accumulator.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"
#include "tile/layout.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// P = exp((S - row_max) * scale), and any row_max that keeps P in range gives the same softmax. So rescaling
// is lazy: a block first uses the stale row_max, with no maximum taken. Only if P comes out too large is
// row_max updated and the block exponentiated again.
//
// With Config::exact_row_max, or with P in e4m3, row_max is updated in every block. `KeepsOffsets` spends
// two registers to save a few instructions in each block: 1.4% of the time for heads of 64, on an H100.
template <class Config, bool KeepsOffsets = true>
struct OnlineSoftmax {
  static constexpr int count = Config::tile_n / 2;
  using Scores = float[count];
  // P, rounded in pairs: in 16 bits that is the layout of an MMA's A operand.
  using Probabilities = u32[count / 2];

  // The bound on a thread's P in one block, which keeps each within f16.
  static constexpr float largest_block_sum = 4096;
  // The fma that takes S to an exponent rounds row_max * scale, but not S * scale. Past this they differ by
  // enough to overflow P or to flush it, so such a row subtracts first.
  static constexpr float largest_fused_exponent = 1 << 20;
  // e4m3 has few binades, so a row's largest P is 2^p_shift, near the top of them.
  static constexpr bool is_fp8 = sizeof(typename Config::ElementP) == 1;
  static constexpr int p_shift = is_fp8 ? 8 : 0;
  static constexpr bool is_exact = Config::exact_row_max || is_fp8;

  // Returns whether a row_max may have changed in this warp. If so, O must be multiplied by `rescale`. A
  // row's bits never depend on another row. S may be overwritten.
  bool update(Scores& s, float scale, bool is_first, Probabilities& p, float (&rescale)[2]) {
    const float scale_log2 = scale * log2_e;
    bool updates = is_first || is_exact;
    bool too_large[2] = {updates, updates};
    float block_sum[2];
#pragma unroll 1
    while (true) {
      float offsets[2];
      if (updates) {
        update_row_max(s, scale_log2, too_large, rescale);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          offsets[row] = row_max[row] * scale_log2;
          stale_offsets_[row] = as_stale(offsets[row]);
        }
        if (__any_sync(full_mask, is_huge(offsets[0]) || is_huge(offsets[1])))
          subtract_huge_maxima(s, offsets);
      } else {
#pragma unroll
        for (int row = 0; row < 2; ++row)
          offsets[row] = KeepsOffsets ? stale_offsets_[row] : as_stale(row_max[row] * scale_log2);
      }
      exponentiate(s, scale_log2, offsets, p, block_sum);
      // Otherwise the additions sink out of the loop, and all of the unrounded P stays in registers.
      fence_operand(block_sum);
      too_large[0] = !(block_sum[0] <= largest_block_sum);
      too_large[1] = !(block_sum[1] <= largest_block_sum);
      if (updates || !__any_sync(full_mask, too_large[0] || too_large[1])) break;
      updates = true;
    }
    row_sum[0] += block_sum[0];
    row_sum[1] += block_sum[1];
    return is_exact ? __any_sync(full_mask, rescale[0] != 1 || rescale[1] != 1) : updates;
  }

  struct Row {
    float inverse_sum;  // normalises P
    float lse;
  };

  // `sink` is a logit that joins the denominator, or -infinity.
  Row finish(int row, float scale, float sink) const {
    const float largest = fmaxf(row_max[row] * scale, lowest_finite);
    const float joint = fmaxf(largest, sink);
    const float rescale = fast_exp2((largest - joint) * log2_e);
    const float total =
        fmaf(fold_lanes<Sum, 4>(row_sum[row]), rescale, fast_exp2(fmaf(sink - joint, log2_e, p_shift)));
    return {total == 0 ? 0 : rescale * fast_reciprocal(total), fmaf(fast_log2(total) - p_shift, ln_2, joint)};
  }

  // Unscaled, since a finite score may overflow in base 2. It starts finite, so that a masked score gives
  // P = 0 and not NaN before the row has seen a key.
  float row_max[2] = {lowest_finite, lowest_finite};
  float row_sum[2] = {0, 0};  // of this thread's columns alone

 private:
  // A row that has seen no key counts as huge, which costs it only time.
  static bool is_huge(float offset) { return fabsf(offset) > largest_fused_exponent; }
  // -infinity makes every later block of a huge row too large, so that it subtracts again.
  static float as_stale(float offset) { return is_huge(offset) ? -infinity() : offset; }

  void subtract_huge_maxima(Scores& s, float (&offsets)[2]) const {
    float maxima[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      maxima[row] = is_huge(offsets[row]) ? row_max[row] : 0;
      offsets[row] = is_huge(offsets[row]) ? 0 : offsets[row];
    }
#pragma unroll
    for (int i = 0; i < count; ++i) s[i] -= maxima[i / 2 % 2];
  }

  void update_row_max(const Scores& s, float scale_log2, const bool (&wanted)[2], float (&rescale)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {s[2 * row], s[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < count / 2; ++i) top[i % 2] = fmaxf(top[i % 2], s[i / 2 * 4 + 2 * row + i % 2]);
      const float maximum = fold_lanes<Max, 4>(fmaxf(top[0], top[1]));
      const bool updates = (__ballot_sync(full_mask, wanted[row]) >> (fresh_lane_index() & ~3) & 0xf) != 0;
      const float new_max = updates ? fmaxf(maximum, row_max[row]) : row_max[row];
      rescale[row] = fast_exp2((row_max[row] - new_max) * scale_log2);
      row_max[row] = new_max;
      row_sum[row] *= rescale[row];
    }
  }

  static void exponentiate(const Scores& s, float scale_log2, const float (&offsets)[2], Probabilities& p,
                           float (&block_sum)[2]) {
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const int row = i / 2 % 2;
      const float offset = is_fp8 ? p_shift - offsets[row] : -offsets[row];
      const float low = fast_exp2(fmaf(s[i], scale_log2, offset));
      const float high = fast_exp2(fmaf(s[i + 1], scale_log2, offset));
      block_sum[row] = (i < 4 ? low : block_sum[row] + low) + high;
      p[i / 2] = pack<typename Config::ElementP>(low, high);
    }
  }

  float stale_offsets_[2] = {};  // row_max * scale, in base 2
};

}  // namespace kiln
