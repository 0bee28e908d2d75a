// A second level of accumulation for FP8. Its tensor cores add with about 14 bits, so over a long row they
// would drop the small terms. Every Config::promote blocks, their sum moves into an f32 total and starts
// again.
#pragma once

#include "ptx/types.cuh"

namespace kiln {

template <class Config>
class Promotion {
 public:
  static constexpr int count = Config::value_columns / 2;
  // The totals are seldom touched, so where registers are short they belong in local memory. An index that
  // the compiler cannot see through keeps them there.
  using Totals = float[count + 4];

  Promotion(Totals& totals, int zero) : totals_(totals + (Config::promote_in_registers ? 0 : 4 * zero)) {}

  // Called after each block but a tile's last. Returns whether `values` were taken, and must start again.
  bool take(const float (&values)[count]) {
    if constexpr (Config::promote == 0) {
      return false;
    } else {
      if (++blocks_ % Config::promote != 0) return false;
      if (blocks_ == Config::promote) {
#pragma unroll
        for (int i = 0; i < count; ++i) totals_[i] = values[i];
      } else {
#pragma unroll
        for (int i = 0; i < count; ++i) totals_[i] = fmaf(totals_[i], owed_[i / 2 % 2], values[i]);
      }
      owed_[0] = owed_[1] = 1;
      return true;
    }
  }

  void rescale(const float (&factor)[2]) {
    owed_[0] *= factor[0];
    owed_[1] *= factor[1];
  }

  // Called after a tile's last block.
  void give_back(float (&values)[count]) {
    if (Config::promote > 0 && blocks_ >= Config::promote) {
#pragma unroll
      for (int i = 0; i < count; ++i) values[i] = fmaf(totals_[i], owed_[i / 2 % 2], values[i]);
    }
    blocks_ = 0;
  }

 private:
  float* totals_;
  float owed_[2] = {1, 1};  // the rescaling that the totals have not had yet
  unsigned blocks_ = 0;
};

}  // namespace kiln
