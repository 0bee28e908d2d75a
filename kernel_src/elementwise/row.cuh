// Any chain of pointwise ops and reductions over a row: norms, softmax, cross-entropy and their gradients.
//
// Each pass evaluates the chain as far as the reductions found so far allow, and the last one stores the
// results. A resident row is read once and stays in registers, those of a whole cluster if it is long. Any
// other row is streamed: each pass reads it again.
//
// With sums of columns, a block takes tile after tile of rows. The sums leave registers for too few rows to
// keep memory busy, so it fetches ahead through row_stages.cuh.
//
// Config:
//   threads, shared_bytes
//   across, cluster       the threads of a block, and the blocks, that share a row
//   width, strips         each of them holds `strips` strips of `width` columns
//   is_resident           those cover the row
//   passes, row_reductions, each_row_reduction(visit)   visit(RowReduction)
//   inputs, results       the strips that Epilogue::compute takes and gives
//   amax_of_quantized[]   the reduction behind a quantisation's scale, or -1 where a row has several scales
//   batch_axes, Epilogue  as in tile/epilogue.cuh; its reductions are sums down the columns
#pragma once

#include "elementwise/row_exchange.cuh"
#include "elementwise/row_stages.cuh"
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
  static constexpr bool sums_columns = Epilogue::reductions > 0;
  using Loaded = Strip<width>[strips][Config::inputs + 1];
  using Results = Strip<width>[Config::results];

  using Exchange = RowExchange<Config>;
  static constexpr int tile_floats = block_rows * strips * strip_step;
  static constexpr int column_sum_slots = sums_columns && block_rows > 1 ? divide_up(tile_floats, 4) : 0;

  struct Shared {
    typename Exchange::Shared exchange;
    // The stages, and at the end the sums of columns.
    float4 slots[greater(greater(RowStages<Config>::slots, column_sum_slots), 1)];
  };

 public:
  static void run(const Params& params) { Row(params).process_rows(); }

 private:
  explicit Row(const Params& params)
      : params_(params), exchange_(shared().exchange), stages_(shared().slots) {}

  void process_rows() {
    pdl_wait();
    pdl_launch_dependents();
    if constexpr (sums_columns) {
#pragma unroll
      for (int stage = 0; stage < Config::stages; ++stage) fetch(blockIdx.x + stage * gridDim.x);
      for (u32 tile = blockIdx.x; tile * block_rows < params_.all_rows; tile += gridDim.x) process(tile);
      store_column_sums();
    } else {
      process(blockIdx.x / cluster);
    }
  }

  static int first_column() {
    return (blockIdx.x % cluster * strips * across + threadIdx.x % across) * width;
  }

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

  // Calls visit(input, strip, view, column).
  void each_input_strip(const At& origin, auto visit) const {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      int input = 0;
      Epilogue::each_input(params_, origin, [&](auto view) {
        visit(input++, strip, view, origin.column + strip * strip_step);
      });
    }
  }

  void fetch(u32 tile) {
    const At origin = locate(tile * block_rows + threadIdx.x / across);
    if (tile * block_rows < params_.all_rows) {
      each_input_strip(origin, [&](int input, int strip, const auto& view, int column) {
        stages_.copy(input, strip, view, origin.row, column);
      });
    }
    stages_.commit();
  }

  void process(u32 tile) {
    const u32 row = tile * block_rows + threadIdx.x / across;
    const At origin = locate(row);
    Loaded loaded;
    if constexpr (Config::stages > 0) stages_.wait();
    if constexpr (Config::is_resident) load(origin, loaded);
    if constexpr (Config::stages > 0) fetch(tile + Config::stages * gridDim.x);
    reduce<0>(origin, loaded);
    each_strip(origin, loaded, [&](int strip, const At& at, Results& results) {
      store(strip, row < params_.all_rows ? at : at.moved(1, 0), results);
    });
  }

  void load(const At& origin, Loaded& loaded) const {
    each_input_strip(origin, [&](int input, int strip, const auto& view, int column) {
      loaded[strip][input] = stages_.load(input, strip, view, origin.row, column);
    });
  }

  // The compiler drops whatever `visit` does not read.
  void each_strip(At origin, Loaded& loaded, auto visit) const {
    do {
      if constexpr (!Config::is_resident) load(origin, loaded);
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        const At at = origin.moved(0, strip * strip_step);
        Results results;
        Epilogue::compute(params_, at, loaded[strip], reduced_, results);
        visit(strip, at, results);
      }
      origin.column += cluster * strips * strip_step;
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
  static float* floats() { return reinterpret_cast<float*>(shared().slots); }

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

  // A later launch adds up the blocks' rows, whose length is padded to 16 bytes.
  void store_column_sums() {
    Epilogue::each_reduction(params_, At{}, [&](int sum, auto, float* partials) {
      const int row = blockIdx.x;
      const View<f32, lesser(width, 4)> view{partials, divide_up(params_.columns, 4) * 4, 1, row + 1,
                                             params_.columns};
      if constexpr (block_rows > 1) add_rows_of_block(column_sums_[sum]);
      if (threadIdx.x >= across) return;
#pragma unroll
      for (int strip = 0; strip < strips; ++strip)
        view.store(row, first_column() + strip * strip_step, column_sums_[sum][strip]);
    });
  }

  // The threads of the block's first row get the result.
  static void add_rows_of_block(Strip<width> (&sums)[strips]) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < strips * width; ++i)
      floats()[i * Config::threads + threadIdx.x] = sums[i / width][i % width];
    __syncthreads();
#pragma unroll 1
    for (int other = threadIdx.x + across; threadIdx.x < across && other < Config::threads; other += across) {
#pragma unroll
      for (int i = 0; i < strips * width; ++i)
        sums[i / width][i % width] += floats()[i * Config::threads + other];
    }
  }

  const Params& params_;
  Exchange exchange_;
  RowStages<Config> stages_;
  float reduced_[Config::row_reductions + 1] = {};
  Strip<width> column_sums_[Epilogue::reductions + 1][strips] = {};
};

}  // namespace kiln
