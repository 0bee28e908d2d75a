// The GEMM for any GPU, dtype, stride and alignment: ordinary loads and f32 multiply-adds (SIMT).
//
// Besides an epilogue (tile/epilogue.cuh), Config has, for example:
//
//   static constexpr int tile = 128;
//   static constexpr bool a_transposed = false, b_transposed = false;  // K is not the contiguous axis
//   static constexpr bool split_k = false;  // the first batch axis counts parts of K, of Params::part_k each
//   static View a(params, at), b(params, at), dual(params, at);        // rows or columns, by K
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
  // The two weights of a dual GEMM take a half each of the tile's columns.
  static constexpr int duals = Config::Epilogue::gemms;
  // Threads stand 16 x 16. Each owns a 4 x 4 square in every 64 x 64 quarter of the tile.
  static constexpr int owned = tile / 16;

  static_assert(Config::threads == 256 && tile % (64 * duals) == 0);

  using Panel = float[tile_k][tile + 4];
  struct alignas(16) Shared {
    Panel a;
    Panel b;
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    auto schedule = gemm_schedule<Config, tile, tile / duals>(params, Config::Epilogue::extents(params), 8);
    ThreadEpilogue<Config> epilogue(params);
    pdl_wait();
    // Only the offsets of groups say how many tiles there are.
    for (unsigned index = blockIdx.x; schedule.reaches(index); index += gridDim.x)
      compute_tile(params, shared, own_part(params, schedule[index]), epilogue);
    epilogue.template store_partials<Config::threads / 32>();
  }

  static Origin own_part(const Params& params, Origin origin) {
    if constexpr (Config::split_k) {
      origin.bounds.k_begin = lesser<i64>(origin.batch[0] * params.part_k, params.k);
      origin.bounds.k_end = lesser<i64>(origin.bounds.k_begin + params.part_k, params.k);
    }
    return origin;
  }

  static void compute_tile(const Params& params, Shared& shared, const Origin& origin,
                           ThreadEpilogue<Config>& epilogue) {
    const Bounds& bounds = origin.bounds;
    float sum[owned][owned] = {};
    PanelCopy<Config::a_transposed, tile> a;
    PanelCopy<Config::b_transposed, tile / duals> b[duals];
    const auto fetch = [&](int k) {
      if (k >= bounds.k_end) return;
      a.fetch(Config::a(params, origin), origin.row, k);
      b[0].fetch(Config::b(params, origin), origin.column, k);
      if constexpr (duals > 1) b[1].fetch(Config::dual(params, origin), origin.column, k);
    };
    fetch(bounds.k_begin);
    for (int k = bounds.k_begin; k < bounds.k_end; k += tile_k) {
      a.put(shared.a, 0);
#pragma unroll
      for (int dual = 0; dual < duals; ++dual) b[dual].put(shared.b, dual * tile / duals);
      __syncthreads();
      fetch(k + tile_k);
      multiply_panels(shared, sum);
      __syncthreads();
    }
    pdl_launch_dependents();

#pragma unroll
    for (int i = 0; i < owned; ++i) {
#pragma unroll
      for (int j = 0; j < owned / duals; j += 4) {
        Strip<4> accumulators[duals];
#pragma unroll
        for (int e = 0; e < 4 * duals; ++e)
          accumulators[e / 4][e % 4] = sum[i][e / 4 * owned / duals + j + e % 4];
        epilogue.template store<4>(origin.moved(place(threadIdx.x / 16, i), place(threadIdx.x % 16, j)),
                                   accumulators);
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
  template <bool Transposed, int Extent>
  struct PanelCopy {
    static constexpr int fetched = Extent * tile_k / Config::threads;

    static int index(int i) { return threadIdx.x + i * Config::threads; }
    static int outer(int i) { return Transposed ? index(i) % Extent : index(i) / tile_k; }
    static int k(int i) { return Transposed ? index(i) / Extent : index(i) % tile_k; }

    template <class View>
    void fetch(const View& operand, int first_outer, int first_k) {
#pragma unroll
      for (int i = 0; i < fetched; ++i) {
        const float value = operand.template load<1>(first_outer + outer(i), first_k + k(i))[0];
        values[i] = first_k + k(i) < operand.columns ? value : 0;
      }
    }

    void put(Panel& panel, int first) const {
#pragma unroll
      for (int i = 0; i < fetched; ++i) panel[k(i)][first + outer(i)] = values[i];
    }

    float values[fetched];
  };
};

}  // namespace kiln
