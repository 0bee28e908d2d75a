// The online softmax of the two rows that a thread has in an accumulator, in base 2.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"
#include "tile/layout.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// A key's weight is 2^(score * scale - reference), and any reference will do that keeps the weights in range.
// So a block is first weighed against the reference as it stands, with no maximum taken. Only if a weight
// comes out too large does the reference move to the row's maximum, and the block is weighed again.
//
// With Config::exact_reference, or with weights in e4m3, it follows the maximum in every block.
template <class Config>
struct OnlineSoftmax {
  static constexpr int count = Config::tile_n / 2;
  using Scores = float[count];
  // Rounded in pairs, which makes 16-bit ones a tensor core's left operand.
  using Weights = u32[count / 2];

  // A thread's weights in one block may add up to this much, which f16 can hold.
  static constexpr float largest_sum = 4096;
  // Finite, so that a masked score gives a weight of 0 and not NaN before the row has seen a key.
  static constexpr float lowest = -1e30f;
  // e4m3 has few binades, so a row's maximum is made to weigh 2^lift, near the top of them.
  static constexpr bool is_narrow = sizeof(typename Config::Weight) == 1;
  static constexpr int lift = is_narrow ? 8 : 0;
  static constexpr bool is_exact = Config::exact_reference || is_narrow;

  // Returns whether a reference may have moved in this warp. If so, what was accumulated from earlier
  // weights must be multiplied by `factor`. A row's bits never depend on another row.
  bool absorb(const Scores& scores, float scale, bool is_first, Weights& weights, float (&factor)[2]) {
    bool moves = is_first || is_exact;
    bool too_large[2] = {moves, moves};
    float block_sum[2];
#pragma unroll 1
    while (true) {
      if (moves) follow_maximum(scores, scale, too_large, factor);
      weigh(scores, scale, weights, block_sum);
      // Or else the additions move out of the loop, and every unrounded weight stays in a register.
      fence_operand(block_sum);
      too_large[0] = block_sum[0] > largest_sum;
      too_large[1] = block_sum[1] > largest_sum;
      if (moves || !__any_sync(full_mask, too_large[0] || too_large[1])) break;
      moves = true;
    }
    sum[0] += block_sum[0];
    sum[1] += block_sum[1];
    return is_exact ? __any_sync(full_mask, factor[0] != 1 || factor[1] != 1) : moves;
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

  float reference[2] = {lowest, lowest};
  float sum[2] = {0, 0};  // of this thread's weights alone

 private:
  void follow_maximum(const Scores& scores, float scale, const bool (&wanted)[2], float (&factor)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < count / 2; ++i) top[i % 2] = fmaxf(top[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      const float maximum = fold_lanes<Max, 4>(fmaxf(top[0], top[1])) * scale - lift;
      const bool moves = (__ballot_sync(full_mask, wanted[row]) >> (fresh_lane_index() & ~3) & 0xf) != 0;
      const float moved = moves ? fmaxf(maximum, reference[row]) : reference[row];
      factor[row] = fast_exp2(reference[row] - moved);
      reference[row] = moved;
      sum[row] *= factor[row];
    }
  }

  void weigh(const Scores& scores, float scale, Weights& weights, float (&block_sum)[2]) const {
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const int row = i / 2 % 2;
      const float low = fast_exp2(fmaf(scores[i], scale, -reference[row]));
      const float high = fast_exp2(fmaf(scores[i + 1], scale, -reference[row]));
      block_sum[row] = (i < 4 ? low : block_sum[row] + low) + high;
      weights[i / 2] = pack<typename Config::Weight>(low, high);
    }
  }
};

}  // namespace kiln
