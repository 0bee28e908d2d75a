// The GEMM for any GPU, dtype, stride and alignment: ordinary loads and f32 multiply-adds (SIMT).
//
// Besides an epilogue (tile/epilogue.cuh), Config has, for example:
//
//   static constexpr int tile_m = 128, tile_n = 256;
//   static constexpr bool a_transposed = false, b_transposed = false;  // K is not the contiguous axis
//   static constexpr bool split_k = false;  // see own_part_of_k
//   static View a(params, at), b(params, at), dual(params, at);  // rows or columns by K; if transposed, K by
//   them
#pragma once

#include "ptx/shared.cuh"
#include "ptx/thread.cuh"
#include "tile/epilogue.cuh"

namespace kiln {

template <class Config>
struct GeneralGemm {
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  static constexpr int tile_m = Config::tile_m, tile_n = Config::tile_n, tile_k = 16;
  // The two weights of a dual GEMM take a half each of the tile's columns.
  static constexpr int duals = Config::Epilogue::gemms;
  // Threads stand 16 x 16. Each owns a 4 x 4 square in every 64 x 64 square of the tile.
  static constexpr int rows = tile_m / 16, columns = tile_n / 16;

  static_assert(Config::threads == 256 && tile_n % (64 * duals) == 0);

  struct alignas(16) Four : Strip<4> {};
  struct alignas(16) Shared {
    float a[2][tile_k][tile_m + 4];
    float b[2][tile_k][tile_n + 4];
  };

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    auto schedule =
        gemm_schedule<Config, tile_m, tile_n / duals>(params, Config::Epilogue::extents(params), 8);
    ThreadEpilogue<Config> epilogue(params);
    pdl_wait();
    // Only the offsets of groups say how many tiles there are.
    for (unsigned index = blockIdx.x; schedule.reaches(index); index += gridDim.x)
      compute_tile(params, shared, own_part_of_k<Config>(params, schedule[index]), epilogue);
    epilogue.template store_partials<Config::threads / 32>();
  }

  static void compute_tile(const Params& params, Shared& shared, const Origin& origin,
                           ThreadEpilogue<Config>& epilogue) {
    const Bounds& bounds = origin.bounds;
    float sum[rows][columns] = {};
    PanelCopy<Config::a_transposed, tile_m> a;
    PanelCopy<Config::b_transposed, tile_n / duals> b[duals];
    const auto fetch = [&](int k) {
      a.fetch(Config::a(params, origin), origin.row, k);
      b[0].fetch(Config::b(params, origin), origin.column, k);
      if constexpr (duals > 1) b[1].fetch(Config::dual(params, origin), origin.column, k);
    };
    if (bounds.k_begin < bounds.k_end) fetch(bounds.k_begin);
#pragma unroll 1
    for (int k = bounds.k_begin, buffer = 0; k < bounds.k_end; k += tile_k, buffer ^= 1) {
      const int live_k = bounds.k_end - k;
      a.put(shared.a[buffer], 0, live_k);
#pragma unroll
      for (int dual = 0; dual < duals; ++dual) b[dual].put(shared.b[buffer], dual * tile_n / duals, live_k);
      __syncthreads();
      if (live_k > tile_k) fetch(k + tile_k);
      multiply_panels(shared.a[buffer], shared.b[buffer], sum);
    }
    // The next tile starts in the first buffer.
    __syncthreads();
    pdl_launch_dependents();

#pragma unroll
    for (int i = 0; i < rows; ++i) {
#pragma unroll
      for (int j = 0; j < columns / duals; j += 4) {
        Strip<4> accumulators[duals];
#pragma unroll
        for (int e = 0; e < 4 * duals; ++e)
          accumulators[e / 4][e % 4] = sum[i][e / 4 * columns / duals + j + e % 4];
        epilogue.template store<4>(origin.moved(place(thread_row(), i), place(thread_column(), j)),
                                   accumulators);
      }
    }
  }

  // A warp stands 4 x 8, so that each of its reads of a panel takes one pass over the banks.
  static int thread_row() { return threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8; }
  static int thread_column() { return threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8; }
  static int place(int thread, int index) { return index / 4 * 64 + thread * 4 + index % 4; }

  static void multiply_panels(const auto& a, const auto& b, float (&sum)[rows][columns]) {
#pragma unroll
    for (int k = 0; k < tile_k; ++k) {
      Four of_a[rows / 4], of_b[columns / 4];
#pragma unroll
      for (int i = 0; i < rows; i += 4)
        of_a[i / 4] = reinterpret_cast<const Four&>(a[k][place(thread_row(), i)]);
#pragma unroll
      for (int j = 0; j < columns; j += 4)
        of_b[j / 4] = reinterpret_cast<const Four&>(b[k][place(thread_column(), j)]);
#pragma unroll
      for (int i = 0; i < rows; ++i) {
#pragma unroll
        for (int j = 0; j < columns; ++j) sum[i][j] = fmaf(of_a[i / 4][i % 4], of_b[j / 4][j % 4], sum[i][j]);
      }
    }
  }

  // A thread's part of the next panel, held in registers while the present one is multiplied: strips of four
  // along the operand's contiguous axis.
  template <bool Transposed, int Extent>
  struct PanelCopy {
    static constexpr int strips = Extent * tile_k / 4 / Config::threads;

    static int index(int i) { return 4 * (threadIdx.x + i * Config::threads); }
    static int outer(int i) { return Transposed ? index(i) % Extent : index(i) / tile_k; }
    static int k(int i) { return Transposed ? index(i) / Extent : index(i) % tile_k; }

    template <class View>
    void fetch(const View& operand, int first_outer, int first_k) {
#pragma unroll
      for (int i = 0; i < strips; ++i) {
        const int at_outer = first_outer + outer(i), at_k = first_k + k(i);
        const int row = Transposed ? at_k : at_outer, column = Transposed ? at_outer : at_k;
        // A group may start anywhere, and a strip only at a multiple of its width.
        if constexpr (Config::group_form == (Transposed ? GroupForm::packed_rows : GroupForm::packed_k)) {
#pragma unroll
          for (int j = 0; j < 4; ++j) values[i][j] = operand.template load<1>(row, column + j)[0];
        } else {
          values[i] = operand.template load<4>(row, column);
        }
      }
    }

    // What lies past the end of K repeats the edge, and may be infinite.
    void put(auto& panel, int first, int live_k) {
#pragma unroll
      for (int i = 0; i < strips; ++i) {
        if (live_k < tile_k) {
#pragma unroll
          for (int j = 0; j < 4; ++j) values[i][j] = k(i) + (Transposed ? 0 : j) < live_k ? values[i][j] : 0;
        }
        if constexpr (Transposed) {
          reinterpret_cast<Four&>(panel[k(i)][first + outer(i)]) = {values[i]};
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) panel[k(i) + j][first + outer(i)] = values[i][j];
        }
      }
    }

    Strip<4> values[strips];
  };
};

}  // namespace kiln
