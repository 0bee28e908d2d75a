// The block scales of a piece of an FP8 GEMM on Hopper: a slab of rows by Config::wgmma_n columns.
#pragma once

#include "gemm/sm90/stage.cuh"

namespace kiln {

// The scale of each partial accumulator. Where they are few, they are read while the tensor cores work.
template <class Config>
class PieceScales {
 public:
  using A = typename Config::A;
  using B = typename Config::B;

  static constexpr bool reads_late = B::scale_run == 1;

  PieceScales() = default;
  PieceScales(const float* scales, int first_row, int first_column) : columns_(scales + first_column) {
    const int row = first_row + threadIdx.x % warpgroup_threads / 32 * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float of_row = 1;
      if constexpr (A::scale_run > 0) {
        const unsigned own = A::scale_run % 16 == 0 ? row : row + fragment_row(lane_index(), 2 * half);
        of_row = scales[scale_count<B> + own / A::scale_run];
      }
#pragma unroll
      for (int i = 0; i < runs; ++i)
        values_[half][i] = B::scale_run > 1 ? of_row * scales[first_column / run + i] : of_row;
    }
  }

  void fence_values() {
    if constexpr (Config::block_scales) fence_operand(values_);
  }

  float operator[](int index) const {
    const float scale = values_[index / 2 % 2][fragment_column(0, index) / run];
    if constexpr (!reads_late) return scale;
    const float2 pair =
        *reinterpret_cast<const float2*>(columns_ + fragment_column(lane_index(), index & ~1));
    return scale * (index % 2 == 0 ? pair.x : pair.y);
  }

 private:
  static constexpr int run = B::scale_run > 1 ? B::scale_run : Config::wgmma_n;
  static constexpr int runs = Config::wgmma_n / run;

  const float* columns_;
  float values_[2][runs];
};

}  // namespace kiln
