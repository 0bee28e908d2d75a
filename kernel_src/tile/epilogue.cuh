// Applying a graph's pointwise ops to strips of a result. The engine renders them as Config::Epilogue:
//
//   static constexpr int gemms, outputs, reductions, quantized;
//   static Position extents(params);
//   static int row_end(params, at);
//   static void compute(params, at, accumulators, results);  // outputs, then reductions, then quantized
//   static void each_input(params, at, visit);      // visit(View)
//   static void each_output(params, at, visit);     // visit(index, View), and any TensorMap
//   static void each_reduction(params, at, visit);  // visit(index, Reduction, partials)
//   static void each_quantized(params, at, visit);  // visit(a struct as in tile/quantize.cuh)
#pragma once

#include "tile/groups.cuh"
#include "tile/indexed_view.cuh"
#include "tile/pointwise_ops.cuh"
#include "tile/quantize.cuh"
#include "tile/reduction.cuh"

namespace kiln {

// One thread's share of the epilogue. It keeps a partial result for each fused reduction.
template <class Config>
class ThreadEpilogue {
 public:
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using At = Position<Config::batch_axes>;
  template <int Width>
  using Accumulators = Strip<Width>[Epilogue::gemms];
  template <int Width>
  using Results = Strip<Width>[Epilogue::outputs + Epilogue::reductions + Epilogue::quantized];

  explicit ThreadEpilogue(const Params& params) : params_(params) {
    Epilogue::each_reduction(
        params, At{}, [&](int index, auto reduction, float*) { partials_[index] = reduction.empty(); });
  }

  template <int Width>
  void compute(const At& at, const Accumulators<Width>& accumulators, Results<Width>& results) {
    Epilogue::compute(params_, at, accumulators, results);
    Epilogue::each_reduction(params_, at, [&](int index, auto reduction, float*) {
      const At extents = Epilogue::extents(params_);
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        const bool is_inside = at.row < Epilogue::row_end(params_, at) && at.column + i < extents.column;
        partials_[index] = reduction.fold(
            partials_[index], is_inside ? results[Epilogue::outputs + index][i] : reduction.empty());
      }
    });
  }

  // Computes the strip at `at` of every output, and stores it.
  template <int Width>
  void store(const At& at, const Accumulators<Width>& accumulators) {
    Results<Width> results;
    compute<Width>(at, accumulators, results);
    Epilogue::each_output(params_, at,
                          [&](int index, auto view) { view.store(at.row, at.column, results[index]); });
  }

  // Each of a block's first `Warps` warps stores its partial results for a later launch to reduce.
  template <int Warps>
  void store_partials() const {
    Epilogue::each_reduction(params_, At{}, [&](int index, auto reduction, float* stored) {
      const float partial = fold_lanes<decltype(reduction)>(partials_[index]);
      if (lane_index() == 0) stored[static_cast<i64>(blockIdx.x) * Warps + threadIdx.x / 32] = partial;
    });
  }

 private:
  const Params& params_;
  float partials_[Epilogue::reductions + 1];
};

// Called before a tile's main loop, so that its epilogue does not wait for memory.
template <class Epilogue, int Rows, int Columns, int Threads, class Params, class Position>
void prefetch_inputs(const Params& params, const Position& origin, int thread) {
  Epilogue::each_input(params, origin, [&](auto view) {
    view.template prefetch<Rows, Columns, Threads>(origin.row, origin.column, thread);
  });
}

}  // namespace kiln
