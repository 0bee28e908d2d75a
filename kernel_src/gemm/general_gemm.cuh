// The product for any GPU, dtype, stride and alignment: ordinary loads and f32 multiply-adds.
#pragma once

#include "ptx/shared.cuh"
#include "ptx/thread.cuh"
#include "tile/epilogue.cuh"

namespace kiln {

template <class Config>
struct GeneralGemm {
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  static constexpr int tile = Config::tile;
  static constexpr int tile_k = 16;
  // Threads stand 16 x 16. Each owns a 4 x 4 square in every 64 x 64 quarter of the tile.
  static constexpr int owned = tile / 16;
  static constexpr int fetched = tile * tile_k / Config::threads;
  static_assert(Config::threads == 256 && tile % 64 == 0);

  using Panel = float[tile_k][tile + 4];
  struct alignas(16) Shared {
    Panel a;
    Panel b;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const Origin origin =
        TileSchedule<tile, tile, Config::batch_axes>(Config::Epilogue::extents(params), 8)[blockIdx.x];
    wait_for_previous_kernel();

    float sum[owned][owned] = {};
    PanelCopy<Config::a_transposed> a;
    PanelCopy<Config::b_transposed> b;
    const auto fetch = [&](int depth) {
      if (depth >= params.k) return;
      a.fetch(Config::a(params, origin), origin.row, depth);
      b.fetch(Config::b(params, origin), origin.column, depth);
    };
    fetch(0);
    for (int depth = 0; depth < params.k; depth += tile_k) {
      a.put(shared.a);
      b.put(shared.b);
      __syncthreads();
      fetch(depth + tile_k);
      multiply_panels(shared, sum);
      __syncthreads();
    }
    admit_next_kernel();

#pragma unroll
    for (int i = 0; i < owned; ++i) {
#pragma unroll
      for (int j = 0; j < owned; j += 4) {
        finish_strip<typename Config::Epilogue>(
            params, origin.moved(place(threadIdx.x / 16, i), place(threadIdx.x % 16, j)),
            Strip<4>{sum[i][j], sum[i][j + 1], sum[i][j + 2], sum[i][j + 3]});
      }
    }
  }

  static int place(int thread, int index) { return index / 4 * 64 + thread * 4 + index % 4; }

  static void multiply_panels(const Shared& shared, float (&sum)[owned][owned]) {
#pragma unroll 4
    for (int k = 0; k < tile_k; ++k) {
#pragma unroll
      for (int i = 0; i < owned; ++i) {
#pragma unroll
        for (int j = 0; j < owned; ++j) {
          sum[i][j] = fmaf(shared.a[k][place(threadIdx.x / 16, i)], shared.b[k][place(threadIdx.x % 16, j)],
                           sum[i][j]);
        }
      }
    }
  }

  // A thread's part of the next panel, held in registers while the present one is multiplied. Neighbouring
  // threads take neighbouring elements of the operand's contiguous axis.
  template <bool Transposed>
  struct PanelCopy {
    static int index(int i) { return threadIdx.x + i * Config::threads; }
    static int outer(int i) { return Transposed ? index(i) % tile : index(i) / tile_k; }
    static int depth(int i) { return Transposed ? index(i) / tile : index(i) % tile_k; }

    template <class View>
    void fetch(const View& operand, int first_outer, int first_depth) {
#pragma unroll
      for (int i = 0; i < fetched; ++i) {
        const float value = operand.template load<1>(first_outer + outer(i), first_depth + depth(i))[0];
        values[i] = first_depth + depth(i) < operand.columns ? value : 0;
      }
    }

    void put(Panel& panel) const {
#pragma unroll
      for (int i = 0; i < fetched; ++i) panel[depth(i)][outer(i)] = values[i];
    }

    float values[fetched];
  };
};

}  // namespace kiln
