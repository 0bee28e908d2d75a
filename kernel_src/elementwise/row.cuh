// Any chain of pointwise ops and reductions over a row: norms, softmax, cross-entropy and their gradients.
//
// Each pass evaluates the chain as far as the reductions found so far allow, and the last one stores the
// results. A resident row is read once and stays in registers, those of a whole cluster if it is long. Any
// other row is streamed: each pass reads it again.
//
// A block has no loads in flight while it reduces, and the registers hold too few rows to keep memory busy.
// So it prefetches a later tile of rows to L2. With sums of columns, blocks are persistent.
//
// Config:
//   threads, shared_bytes
//   across, cluster       the threads of a block, and the blocks, that share a row
//   width, strips         each of them holds `strips` strips of `width` columns
//   is_resident           those cover the row
//   passes, row_reductions, each_row_reduction(visit)   visit(RowReduction)
//   inputs, results       the strips that Epilogue::compute takes and gives
//   is_hoisted[]          an input is the same for all rows, and a persistent block loads it once
//   is_prefetched[]       an input is prefetched, `prefetch_tiles` ahead
//   amax_of_quantized[]   the reduction behind a quantisation's scale, or -1 where a row has several scales
//   batch_axes, Epilogue  as in tile/epilogue.cuh; its reductions are sums down the columns
#pragma once

#include "elementwise/row_exchange.cuh"
#include "ptx/shared.cuh"
#include "ptx/thread.cuh"
#include "tile/epilogue.cuh"

namespace kiln {

// `Result` is the index of its operand among the results of Epilogue::compute.
template <class Kind, int Index, int Pass, int Result>
struct RowReduction {
  using Reduction = Kind;
  static constexpr int index = Index, pass = Pass, result = Result;
};

template <class Config>
class Row {
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using At = Position<Config::batch_axes>;
  static constexpr int width = Config::width, strips = Config::strips, across = Config::across,
                       cluster = Config::cluster;
  static constexpr int block_rows = Config::threads / across;
  static constexpr int strip_step = across * width;
  static constexpr int block_columns = strips * strip_step, tile_floats = block_rows * block_columns;
  static constexpr bool sums_columns = Epilogue::reductions > 0;
  using Loaded = Strip<width>[strips][Config::inputs + 1];
  using Results = Strip<width>[Config::results];

  using Exchange = RowExchange<Config>;

  struct Shared {
    typename Exchange::Shared exchange;
    alignas(16) float column_sums[sums_columns && block_rows > 1 ? tile_floats : 1];
  };

 public:
  static void run(const Params& params) { Row(params).process_rows(); }

 private:
  explicit Row(const Params& params) : params_(params), exchange_(shared().exchange) {}

  void process_rows() {
    pdl_wait();
    pdl_launch_dependents();
    Loaded loaded;
    u32 tile = blockIdx.x / cluster;
    if constexpr (sums_columns) {
      load(locate(0), loaded, [](int input) { return Config::is_hoisted[input]; });
      for (; tile * block_rows < params_.all_rows; tile += gridDim.x / cluster) process(tile, loaded);
      store_column_sums();
    } else {
      process(tile, loaded);
    }
  }

  static int block_column() { return blockIdx.x % cluster * block_columns; }
  static int first_column() { return block_column() + threadIdx.x % across * width; }

  // Threads past the last row repeat it, and store nothing.
  At locate(u32 row) const {
    const At extents = Epilogue::extents(params_);
    At at{.column = first_column()};
    row = min(row, static_cast<u32>(params_.all_rows - 1));
    at.row = Config::batch_axes == 0 ? row : row % extents.row;
    row /= extents.row;
#pragma unroll
    for (int axis = Config::batch_axes - 1; axis >= 0; --axis) {
      at.batch[axis] = axis == 0 ? row : row % extents.batch[axis];
      row /= extents.batch[axis];
    }
    return at;
  }

  void prefetch(u32 tile) const {
    const u32 row = tile * block_rows + threadIdx.x / across;
    if (row >= params_.all_rows) return;
    const At origin = locate(row);
    int input = 0;
    Epilogue::each_input(params_, origin, [&](auto view) {
      if (Config::is_prefetched[input++])
        view.template prefetch<1, block_columns, across>(origin.row, block_column(), threadIdx.x % across);
    });
  }

  void process(u32 tile, Loaded& loaded) {
    const u32 row = tile * block_rows + threadIdx.x / across;
    const At origin = locate(row);
    if constexpr (Config::is_resident)
      load(origin, loaded, [](int input) { return !Config::is_hoisted[input]; });
    if constexpr (Config::prefetch_tiles > 0) prefetch(tile + Config::prefetch_tiles);
    reduce<0>(origin, loaded);
    each_strip(origin, loaded, [&](int strip, const At& at, Results& results) {
      store(strip, row < params_.all_rows ? at : at.moved(1, 0), results);
    });
  }

  void load(const At& origin, Loaded& loaded, auto is_wanted) const {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      int input = 0;
      Epilogue::each_input(params_, origin, [&](auto view) {
        if (is_wanted(input))
          loaded[strip][input] = view.template load<width>(origin.row, origin.column + strip * strip_step);
        ++input;
      });
    }
  }

  // The compiler drops whatever `visit` does not read.
  void each_strip(At origin, Loaded& loaded, auto visit) const {
    do {
      if constexpr (!Config::is_resident) load(origin, loaded, [](int) { return true; });
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        const At at = origin.moved(0, strip * strip_step);
        Results results;
        Epilogue::compute(params_, at, loaded[strip], reduced_, results);
        visit(strip, at, results);
      }
      origin.column += cluster * block_columns;
    } while (!Config::is_resident && static_cast<u32>(origin.column - first_column()) < params_.columns);
  }

  // The width divides the length of a row, so a strip is inside it as a whole.
  bool is_inside(const At& at) const { return at.column < params_.columns; }

  template <int Pass>
  void reduce(const At& origin, Loaded& loaded) {
    if constexpr (Pass < Config::passes) {
      const auto each_reduction = [](auto visit) {
        Config::each_row_reduction([&]<class One>(One one) {
          if constexpr (One::pass == Pass) visit(one, typename One::Reduction{});
        });
      };
      float partials[Config::row_reductions];
      each_reduction([&](auto one, auto reduction) { partials[one.index] = reduction.empty(); });
      each_strip(origin, loaded, [&](int, const At& at, const Results& results) {
        each_reduction([&](auto one, auto reduction) {
#pragma unroll
          for (int i = 0; i < width; ++i) {
            if (is_inside(at))
              partials[one.index] = reduction.fold(partials[one.index], results[one.result][i]);
          }
        });
      });
      int count = 0;
      each_reduction([&]<class Reduction>(auto one, Reduction) {
        reduced_[one.index] = fold_lanes<Reduction, lesser(across, 32)>(partials[one.index]);
        if constexpr (across > 32) exchange_.send(one.index, reduced_[one.index]);
        ++count;
      });
      if constexpr (across > 32) exchange_.wait(count);
      each_reduction([&]<class Reduction>(auto one, Reduction) {
        if constexpr (across > 32) reduced_[one.index] = exchange_.template fold<Reduction>(one.index);
        if constexpr (is_same<Reduction, Mean>)
          reduced_[one.index] = fast_divide(reduced_[one.index], params_.columns);
      });
      exchange_.advance();
      reduce<Pass + 1>(origin, loaded);
    }
  }

  static Shared& shared() { return shared_storage<Shared, Config::shared_bytes>(); }

  void store(int strip, const At& at, Results& results) {
    Epilogue::each_output(params_, at,
                          [&](int index, auto view) { view.store(at.row, at.column, results[index]); });
    Epilogue::each_quantized(params_, at, [&]<class Quantized>(Quantized) {
      quantize<Quantized>(at, results[Quantized::result]);
    });
#pragma unroll
    for (int sum = 0; sum < Epilogue::reductions; ++sum) {
#pragma unroll
      for (int i = 0; i < width; ++i) {
        if (at.row < params_.rows) column_sums_[sum][strip][i] += results[Epilogue::outputs + sum][i];
      }
    }
  }

  template <class Quantized>
  void quantize(const At& at, Strip<width> values) const {
    constexpr int whole =
        Config::amax_of_quantized[Quantized::result - Epilogue::outputs - Epilogue::reductions];
    constexpr int block = whole >= 0 ? 0 : Quantized::columns;
    float amax = 0;
    if constexpr (whole >= 0) {
      amax = reduced_[whole];
    } else {
#pragma unroll
      for (int i = 0; i < width; ++i) amax = Amax::fold(amax, is_inside(at) ? values[i] : 0);
      amax = fold_lanes<Amax, block / width>(amax);
    }
    const BlockScale<Quantized> scale(amax);
    const bool starts_block = at.column == block_index<block>(at.column) * block;
    if (starts_block && at.row < params_.rows && is_inside(at))
      *Quantized::scales(params_, at).template at<1>(at.row, block_index<block>(at.column)) = {scale.stored};
#pragma unroll
    for (int i = 0; i < width; ++i) values[i] *= scale.inverse;
    Quantized::visit_data(params_, at, [&](auto view) { view.store(at.row, at.column, values); });
  }

  // A later launch adds up the clusters' rows, whose length is padded to 16 bytes.
  void store_column_sums() {
    using Floats = View<f32, lesser(width, 4)>;
    Epilogue::each_reduction(params_, At{}, [&](int sum, auto, float* partials) {
      const int row = blockIdx.x / cluster;
      const Floats result{partials, divide_up(params_.columns, 4) * 4, 1, row + 1, params_.columns};
      const auto store_own = [&](const Floats& view, int view_row) {
#pragma unroll
        for (int strip = 0; strip < strips; ++strip)
          view.store(view_row, first_column() + strip * strip_step, column_sums_[sum][strip]);
      };
      if constexpr (block_rows == 1) {
        store_own(result, row);
      } else {
        const Floats rows{shared().column_sums, block_columns, 1, block_rows, block_columns};
        __syncthreads();
        store_own(rows, threadIdx.x / across);
        __syncthreads();
        for (int column = threadIdx.x; column < block_columns; column += Config::threads) {
          Strip<1> total{};
#pragma unroll 8
          for (int each = 0; each < block_rows; ++each)
            total[0] += shared().column_sums[each * block_columns + column];
          result.store(row, column, total);
        }
      }
    });
  }

  const Params& params_;
  Exchange exchange_;
  float reduced_[Config::row_reductions + 1] = {};
  Strip<width> column_sums_[Epilogue::reductions + 1][strips] = {};
};

}  // namespace kiln
