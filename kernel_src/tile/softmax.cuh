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
// With Config::exact_reference, it follows the maximum in every block.
template <class Config>
struct OnlineSoftmax {
  using Element = typename Config::Element;
  static constexpr bool fp8 = sizeof(Element) == 1;
  static constexpr int count = Config::tile_n / 2;
  using Scores = float[count];
  // Rounded and ordered as a tensor core's left operand; even registers hold the first row.
  using Weights = u32[count * sizeof(Element) / 4];

  // The weight of the score that sets the reference. e4m3 has little range, so its weights sit near the top.
  static constexpr int log2_top = fp8 ? 7 : 0;
  // Finite, so that a masked score gives a weight of 0 and not NaN before the row has seen a key.
  static constexpr float lowest = -1e30f;

  // Returns whether a reference may have moved in this warp. If so, what was accumulated from earlier
  // weights must be multiplied by `factor`. A row's bits never depend on another row.
  bool absorb(const Scores& scores, float scale, bool is_first, Weights& weights, float (&factor)[2]) {
    bool moves = is_first || Config::exact_reference;
    bool too_large[2] = {moves, moves};
    float block_sum[2];
#pragma unroll 1
    while (true) {
      if (moves) follow_maximum(scores, scale, too_large, factor);
      weigh(scores, scale, weights, block_sum);
      // Or else the additions move out of the loop, and every unrounded weight stays in a register.
      pin(block_sum);
      too_large[0] = overflows(0, weights, block_sum[0]);
      too_large[1] = overflows(1, weights, block_sum[1]);
      if (moves || !__any_sync(whole_warp, too_large[0] || too_large[1])) break;
      moves = true;
    }
    sum[0] += block_sum[0];
    sum[1] += block_sum[1];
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

  float reference[2] = {lowest, lowest};
  float sum[2] = {0, 0};  // of this thread's weights alone

 private:
  void follow_maximum(const Scores& scores, float scale, const bool (&wanted)[2], float (&factor)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < count / 2; ++i) top[i % 2] = fmaxf(top[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      const float maximum = fmaf(fold_lanes<Max, 4>(fmaxf(top[0], top[1])), scale, -log2_top);
      const bool moves = (__ballot_sync(whole_warp, wanted[row]) >> (fresh_lane_index() & ~3) & 0xf) != 0;
      const float moved = moves ? fmaxf(maximum, reference[row]) : reference[row];
      factor[row] = fast_exp2(reference[row] - moved);
      reference[row] = moved;
      sum[row] *= factor[row];
    }
  }

  void weigh(const Scores& scores, float scale, Weights& weights, float (&block_sum)[2]) const {
    // Called once for each pair of neighbours, the first pair of each row first.
    const auto weigh_pair = [&](int i) {
      const int row = i / 2 % 2;
      const float low = fast_exp2(fmaf(scores[i], scale, -reference[row]));
      const float high = fast_exp2(fmaf(scores[i + 1], scale, -reference[row]));
      block_sum[row] = (i < 4 ? low : block_sum[row] + low) + high;
      return pack<Element>(low, high);
    };
#pragma unroll
    for (int i = 0; i < sizeof(Weights) / 4; ++i) {
      if constexpr (fp8) {
        const u32 low = weigh_pair(i / 2 * 8 + i % 2 * 2);
        weights[i] = low | weigh_pair(i / 2 * 8 + i % 2 * 2 + 4) << 16;
      } else {
        weights[i] = weigh_pair(2 * i);
      }
    }
  }

  static bool overflows(int row, const Weights& weights, float block_sum) {
    if constexpr (fp8) {
      // Adding 8 to the byte of an e4m3 carries into its sign from 256 up, and 448 is the largest.
      u32 carries = 0;
#pragma unroll
      for (int i = row; i < sizeof(Weights) / 4; i += 2) carries |= weights[i] + 0x08080808;
      return (carries & 0x80808080) != 0;
    } else {
      return block_sum > 4096;
    }
  }
};

}  // namespace kiln
