// The elementwise engines and their knobs. Each engine's file gives its knobs' names and ranges.
#pragma once

#include "jit/engines/engine.h"

namespace kiln {

namespace engines {
extern const Engine pointwise, quantize, reduce, row;
}  // namespace engines

struct PointwiseKnobs : Knobs {
  static constexpr const Engine& engine = engines::pointwise;

  int width = derived;   // elements for each thread
  int across = derived;  // threads along a row
};

struct QuantizeKnobs : Knobs {
  static constexpr const Engine& engine = engines::quantize;

  int width = derived;   // columns for each thread
  int rows = derived;    // rows for each thread
  int across = derived;  // threads along a row
  int threads = derived;
};

struct RowKnobs : Knobs {
  static constexpr const Engine& engine = engines::row;

  int width = derived;    // columns in a strip
  int strips = derived;   // that each thread holds at once
  int across = derived;   // threads of a block along a row
  int cluster = derived;  // blocks along a row
  int threads = derived;
  // KiB for each SM. On an H100, 24 cost the gradients of norms up to 6%, and 40 up to 26%.
  int prefetch = 32;
};

struct ReduceKnobs : Knobs {
  static constexpr const Engine& engine = engines::reduce;

  int parts = 1;  // of the reduced elements, which a second launch folds
};

}  // namespace kiln
