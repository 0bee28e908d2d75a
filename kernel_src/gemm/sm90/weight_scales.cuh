// The block scales of a thread's weights in gemm/sm90/hopper_widen.cuh: two neighbouring columns in each
// slab.
#pragma once

#include "ptx/thread.cuh"
#include "tile/schedule.cuh"
#include "tile/widen.cuh"

namespace kiln {

// The scales of a stage come from global memory while the stage before is multiplied. The four lanes that
// have the same columns share out the blocks.
template <class Config, int Slabs, int SlabColumns>
class WeightScales {
 public:
  using B = typename Config::B;

  // `at` has the thread's first column.
  void fetch(const typename Config::Params& params, const Position<Config::batch_axes>& at, int k) {
    if constexpr (B::scaling != Scaling::none) {
      constexpr bool is_dual = Config::Epilogue::gemms > 1;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int slab = i / 2 % Slabs;
        const int column = at.column + (is_dual ? 0 : slab * SlabColumns) + i % 2;
        const int first = k + (i / (2 * Slabs) * 4 + lane_index() % 4) % blocks * B::block;
        const auto scale = *(is_dual && slab > 0 ? Config::Dual::scales(params, at).at(column, first)
                                                 : B::scales(params, at).at(column, first));
        if constexpr (B::scaling == Scaling::sums) {
          fetched_[i] = prepare_scale<B>(scale);
        } else {
          fetched_[i] = scale.bits;
        }
      }
    }
  }

  void advance() {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (B::scaling == Scaling::sums) present_[i] = fetched_[i];
      if constexpr (B::scaling == Scaling::elements)
        present_[i] = prepare_scale<B>(typename B::Scale{static_cast<u8>(fetched_[i])});
    }
  }

  // To 32 widened elements of one column, from `k` of the stage.
  void apply(u32 (&pairs)[4], int slab, int half, int k) const {
    if constexpr (B::scaling == Scaling::elements) {
      u32 scale;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int block = (k + 8 * i) / B::block;
        if (8 * i % B::block == 0)
          scale = __shfl_sync(full_mask, present_[(block / 4 * Slabs + slab) * 2 + half], block % 4, 4);
        pairs[i] = multiply_pairs<typename B::Element>(pairs[i], scale);
      }
    }
  }

  template <class Sums>
  void promote(const Sums& partial, Sums& sums) const {
    static_assert(blocks == 1);
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Config::tile_m / 2; ++i)
        sums[slab][i] =
            fmaf(partial[slab][i], __uint_as_float(present_[2 * slab + i / 2 % 2]), sums[slab][i]);
    }
  }

 private:
  static constexpr int blocks = divide_up(Config::tile_k, greater(B::block, 16));
  static constexpr int count = 2 * Slabs * divide_up(blocks, 4);

  u32 fetched_[count];
  u32 present_[count];
};

}  // namespace kiln
