// A tile on its way from the accumulators of mma.sync to the epilogue. Warps that took different parts of K
// each leave a copy, and the copies are added in a fixed order.
#pragma once

#include "tile/epilogue.cuh"

namespace kiln {

// The two results of a dual GEMM lie side by side. Padding spreads a warp's accumulators over the banks.
template <class Config, int Parts, int Padding>
struct alignas(16) PartialSums {
  using Epilogue = typename Config::Epilogue;
  static constexpr int rows = Config::tile_m;
  static constexpr int span = Config::tile_n / Epilogue::gemms;

  // Called by the whole block, once all parts are written. They may be overwritten when it returns.
  void finish(const Position<Config::batch_axes>& origin, ThreadEpilogue<Config>& epilogue) const {
    constexpr int row_strips = span / 4;
    const int strips = min(rows, origin.bounds.row_end - origin.row) * row_strips;
    __syncthreads();
#pragma unroll 2
    for (unsigned strip = threadIdx.x; strip < strips; strip += Config::threads) {
      const int row = strip / row_strips;
      const int column = strip % row_strips * 4;
      Strip<4> accumulators[Epilogue::gemms];
#pragma unroll
      for (int dual = 0; dual < Epilogue::gemms; ++dual)
        accumulators[dual] = sum_at(row, dual * span + column);
      epilogue.template store<4>(origin.moved(row, column), accumulators);
    }
    __syncthreads();
  }

  Strip<4> sum_at(int row, int column) const {
    Strip<4> total;
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const float4 four = *reinterpret_cast<const float4*>(&parts[part][row][column]);
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] = part == 0 ? values[i] : total[i] + values[i];
    }
    return total;
  }

  float parts[Parts][rows][Config::tile_n + Padding];
};

}  // namespace kiln
