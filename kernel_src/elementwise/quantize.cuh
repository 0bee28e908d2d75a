// Quantises the result of pointwise ops.
//
// A tile is cut into patches: the largest rectangles that never straddle two blocks. Where a patch is a whole
// block, one launch does everything. Other blocks are `spread`: an amax pass before it reduces the maxima of
// their patches into the workspace, atomically, which gives the same bits in any order.
//
// Config: threads, shared_bytes; height and width, a thread's rows and columns; across, the threads along a
// row; is_amax_pass; and batch_axes and Epilogue, as in tile/epilogue.cuh. Params: rows, columns.
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "tile/epilogue.cuh"
#include "tile/strips.cuh"

namespace kiln {

template <class Config>
struct Quantize {
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using At = Position<Config::batch_axes>;
  static constexpr int width = Config::width, height = Config::height, across = Config::across;
  static constexpr int tile_rows = Config::threads / across * height, tile_columns = across * width;

  struct Shared {
    float maxima[greater(width, height)][Config::threads];
  };

  // A thread's part of the patches of one quantisation.
  template <class Quantized>
  struct Patches {
    static constexpr int common(int block, int tile) {
      return block == 0 ? tile : lesser(block & -block, tile);
    }
    static constexpr int rows = common(Quantized::rows, tile_rows);
    static constexpr int columns = common(Quantized::columns, tile_columns);
    static constexpr int down = divide_up(height, rows), along = divide_up(width, columns);
    // The bits of a thread's index that differ within a patch.
    static constexpr int sharers = (divide_up(rows, height) - 1) * across + divide_up(columns, width) - 1;

    static constexpr int patch_of(int row, int column) { return row / rows * along + column / columns; }
    static At corner(const At& at, int patch) {
      return at.moved(patch / along * rows, patch % along * columns);
    }

    float maxima[down * along] = {};
  };

  static void run(const Params& params) {
    const At at = thread_origin<Config, width, height>(Epilogue::extents(params));
    pdl_wait();
    pdl_launch_dependents();

    // No load may pass a store, so all the rows are computed first.
    ThreadEpilogue<Config> epilogue(params);
    typename ThreadEpilogue<Config>::template Results<width> results[height];
#pragma unroll
    for (int row = 0; row < height; ++row)
      epilogue.template compute<width>(at.moved(row, 0), {}, results[row]);
    Epilogue::each_output(params, at, [&](int output, auto view) {
#pragma unroll
      for (int row = 0; row < height; ++row) view.store(at.row + row, at.column, results[row][output]);
    });
    Epilogue::each_quantized(params, at, [&]<class Quantized>(Quantized) {
      Strip<width> values[height];
#pragma unroll
      for (int row = 0; row < height; ++row) values[row] = results[row][Quantized::result];
      quantize<Quantized>(params, at, values);
    });
  }

  template <class Quantized>
  static void quantize(const Params& params, const At& at, Strip<width> (&values)[height]) {
    using Own = Patches<Quantized>;
    Own patches;
    if constexpr (Config::is_amax_pass || !Quantized::spread) find_maxima(params, at, values, patches);

    float inverses[Own::down * Own::along];
#pragma unroll
    for (int patch = 0; patch < Own::down * Own::along; ++patch) {
      const At corner = Own::corner(at, patch);
      const int row = block_index<Quantized::rows>(corner.row);
      const int column = block_index<Quantized::columns>(corner.column);
      const bool leads = (threadIdx.x & Own::sharers) == 0 && is_inside(params, corner);
      float amax = patches.maxima[patch];
      if constexpr (Config::is_amax_pass) {
        // Magnitudes are ordered as their bits are, with NaN on top.
        auto* place = Quantized::maxima(params, at).template at<1>(row, column);
        if (leads) atomicMax(reinterpret_cast<u32*>(place), __float_as_uint(amax));
      } else {
        if constexpr (Quantized::spread)
          amax = Quantized::maxima(params, at).template load<1>(row, column)[0];
        const BlockScale<Quantized> scale(amax);
        inverses[patch] = scale.inverse;
        // Each patch of a spread block stores the same scale.
        store_if(leads, Quantized::scales(params, at).template at<1>(row, column), scale.stored);
      }
    }
    if constexpr (!Config::is_amax_pass) {
      store_data<Quantized>(params, at, [&](int row, int column) {
        return values[row][column] * inverses[Own::patch_of(row, column)];
      });
    }
  }

  static bool is_inside(const Params& params, const At& at) {
    return at.row < params.rows && at.column < params.columns;
  }

  template <class Own>
  static void find_maxima(const Params& params, const At& at, Strip<width> (&values)[height], Own& patches) {
    // Only the threads at the edges pay for clearing what lies past them.
    if (!is_inside(params, at.moved(height - 1, width - 1))) {
#pragma unroll
      for (int i = 0; i < height * width; ++i) {
        if (!is_inside(params, at.moved(i / width, i % width))) values[i / width][i % width] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < height * width; ++i) {
      float& maximum = patches.maxima[Own::patch_of(i / width, i % width)];
      maximum = Amax::fold(maximum, values[i / width][i % width]);
    }
    fold_threads<Own::sharers>(patches.maxima);
  }

  // Every thread gets the maxima of those whose index differs from its own only in the bits of Sharers.
  template <int Sharers, int Count>
  static void fold_threads(float (&maxima)[Count]) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if ((Sharers & bit) == 0) continue;
#pragma unroll
      for (float& maximum : maxima) maximum = max_or_nan(maximum, __shfl_xor_sync(full_mask, maximum, bit));
    }
    if constexpr (Sharers >= 32) {
      Shared& shared = shared_storage<Shared, Config::shared_bytes>();
      if constexpr (Epilogue::quantized > 1) __syncthreads();
#pragma unroll
      for (int i = 0; i < Count; ++i) shared.maxima[i][threadIdx.x] = maxima[i];
      __syncthreads();
#pragma unroll
      for (int bits = 32; bits < Config::threads; bits += 32) {
        if ((bits & ~Sharers) != 0) continue;
#pragma unroll
        for (int i = 0; i < Count; ++i)
          maxima[i] = max_or_nan(maxima[i], shared.maxima[i][threadIdx.x ^ bits]);
      }
    }
  }

  // In strips along the axis that is contiguous.
  template <class Quantized, class Value>
  static void store_data(const Params& params, const At& at, Value value) {
    constexpr bool transposed = Quantized::transposed;
    constexpr int length = transposed ? height : width;
    Quantized::visit_data(params, at, [&](auto view) {
#pragma unroll
      for (int line = 0; line < height * width / length; ++line) {
        Strip<length> strip;
#pragma unroll
        for (int i = 0; i < length; ++i) strip[i] = transposed ? value(i, line) : value(line, i);
        view.store((transposed ? at.column : at.row) + line, transposed ? at.row : at.column, strip);
      }
    });
  }
};

}  // namespace kiln
