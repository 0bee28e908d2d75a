// A 16-bit bias on its way to a warp's accumulators. Loads of single scores would keep shared memory's data
// path busier than the GEMMs do, so each warp copies its part of the next block in pieces of 16 bytes.
//
//   using Bias = bf16;  View bias(params, ScoreAt);  // if Config::stages_bias
#pragma once

#include "attention/score_function.cuh"
#include "ptx/global.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace kiln {

// For 16 rows by Config::tile_n columns of S. It is stored as the tensor is, queries by keys.
template <class Config, bool KeysAreRows>
struct alignas(16) StagedBias {
  static constexpr int queries = KeysAreRows ? Config::tile_n : 16, keys = KeysAreRows ? 16 : Config::tile_n;
  // The padding spreads ldmatrix's rows over the banks.
  static constexpr int pitch = 2 * keys + 16;

  // `start_of(i)` is the ScoreAt of the ith query's first key.
  void fetch(const typename Config::Params& params, auto start_of) {
    constexpr int row_lanes = keys % 64 == 0 ? 8 : keys % 32 == 0 ? 4 : 2;
    const int lane = fresh_lane_index();
    __syncwarp();
#pragma unroll
    for (int first = 0; first < queries; first += 32 / row_lanes) {
      const int query = first + lane / row_lanes, key = lane % row_lanes * 8;
      const ScoreAt at = start_of(query);
      const auto view = Config::bias(params, at);
      const auto* row = view.template at<1>(min(at.row, view.rows - 1), 0);
#pragma unroll
      for (int run = 0; run < keys; run += 8 * row_lanes) {
        const int live = clamp(view.columns - at.column - key - run, 0, 8);
        cp_async_padded(shared_address(bytes) + query * pitch + 2 * (key + run),
                        row + (live > 0 ? at.column + key + run : 0), 2 * live);
      }
    }
  }

  // S becomes S * scale + bias.
  void add_to(float (&s)[Config::tile_n / 2], float scale) const {
    using Bias = typename Config::Bias;
    const int lane = fresh_lane_index();
    const u32 first =
        shared_address(bytes) +
        (KeysAreRows ? (lane / 16 * 8 + lane % 8) * pitch + (lane & 8) * 2 : lane % 16 * pitch + (lane & 16));
    cp_async_wait_all();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < Config::tile_n; column += 16) {
      u32 pairs[4];
      ldmatrix<KeysAreRows>(first + column * (KeysAreRows ? pitch : 2), pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        s[column / 2 + i] =
            fmaf(s[column / 2 + i], scale, widen(Bias{static_cast<u16>(pairs[i / 2] >> i % 2 * 16)}));
    }
  }

  u8 bytes[queries * pitch];
};

}  // namespace kiln
