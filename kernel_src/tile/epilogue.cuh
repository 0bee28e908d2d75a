// Applying a graph's pointwise ops to strips of a result. The engine renders them as Config::Epilogue:
//
//   static constexpr int outputs;
//   static Position extents(params);
//   static void compute(params, at, product, results);  // one strip of each output
//   static void each_input(params, at, visit);          // visit(View)
//   static void each_output(params, at, visit);         // visit(index, View), and its TensorMap if it has
//   one
#pragma once

#include "tile/pointwise_ops.cuh"
#include "tile/schedule.cuh"
#include "tile/view.cuh"

namespace kiln {

// Computes the strip at `at` of every output, and stores it.
template <class Epilogue, class Params, class Position, int Width>
void finish_strip(const Params& params, const Position& at, const Strip<Width>& product) {
  Strip<Width> results[Epilogue::outputs];
  Epilogue::compute(params, at, product, results);
  Epilogue::each_output(params, at,
                        [&](int index, auto view) { view.store(at.row, at.column, results[index]); });
}

// Called before a tile's main loop, so that its epilogue does not wait for memory.
template <class Epilogue, int Rows, int Columns, int Threads, class Params, class Position>
void prefetch_inputs(const Params& params, const Position& origin, int thread) {
  Epilogue::each_input(params, origin, [&](auto view) {
    view.template prefetch<Rows, Columns, Threads>(origin.row, origin.column, thread);
  });
}

}  // namespace kiln
