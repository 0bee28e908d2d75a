// The GEMM engines and their knobs. Each engine's file gives its knobs' names and ranges.
#pragma once

#include "jit/engines/engine.h"

namespace kiln {

namespace engines {
extern const Engine hopper_gemm, hopper_split, hopper_widen, sm100_gemm, sm120_gemm, mma_gemm, mma_stream,
    general_gemm;
}  // namespace engines

struct HopperGemmKnobs : Knobs {
  static constexpr const Engine& engine = engines::hopper_gemm;

  int tile_m = 128;
  int tile_n = 128;
  int tile_k = derived;
  int stages = derived;     // as many as fit
  int consumers = derived;  // warpgroups
  int pingpong = 0;
  int cluster_m = 1;
  int cluster_n = 1;
  int raster_group = 8;           // rows of clusters that are walked together, for L2
  int store_buffers = derived;    // for each warp's TMA stores; 0 stores from registers
  int subtile_n = derived;        // columns of an epilogue subtile
  int deferred_stores = derived;  // subtiles that are stored under the next tile's main loop
  int store_order = derived;      // 0: what is quantised by column is stored first; 1: by row
  int evict_first = 0;  // the operand that is read once, and should leave L2 first: 1 for A, 2 for B
  int pdl = 1;          // programmatic dependent launch (PDL)
};

struct HopperSplitKnobs : Knobs {
  static constexpr const Engine& engine = engines::hopper_split;

  int tile_m = 64;  // wgmma's rows: with swap_ab, the result's columns
  int tile_n = 64;
  int tile_k = derived;
  int stages = derived;  // as many as fit in half an SM, or else in a whole one
  int consumers = derived;
  int swap_ab = 1;
  int split_k = 1;
  int cluster_m = 1;
  int cluster_n = 1;
  int raster_group = 8;
  int evict_first = 0;
  int pdl = 1;
  int flex = 0;  // with swap_ab: how much narrower than tile_n the tiles may get, to share the rows evenly
};

struct HopperWidenKnobs : Knobs {
  static constexpr const Engine& engine = engines::hopper_widen;

  int tile_m = 128;  // of the 16-bit operand
  int tile_n = 256;  // of the weights
  int tile_k = derived;
  int stages = derived;  // as many as fit in half an SM, or else in a whole one
  int consumers = derived;
  int raster_group = 8;
  int pdl = 1;
  int cluster_n = 1;
};

struct Sm100GemmKnobs : Knobs {
  static constexpr const Engine& engine = engines::sm100_gemm;

  int tile_n = 128;  // by 128 rows in each block
  int blocks = 1;    // 2: a CTA pair
  int stages = derived;
  int accumulators = derived;  // two where tensor memory has room
  int raster_group = 8;
  int store_buffers = derived;
  int subtile_n = derived;
  int store_order = derived;
  int pdl = 1;
};

struct Sm120GemmKnobs : Knobs {
  static constexpr const Engine& engine = engines::sm120_gemm;

  int tile_m = 128;
  int tile_n = 128;
  int stages = derived;
  int pingpong = 0;
  int raster_group = 8;
  int store_buffers = derived;
  int subtile_n = derived;
  int store_order = derived;
  int pdl = 1;
};

struct MmaGemmKnobs : Knobs {
  static constexpr const Engine& engine = engines::mma_gemm;

  int tile_m = 128;
  int tile_n = 128;
  int tile_k = derived;  // four instructions deep, and two for each warp
  int stages = derived;  // up to four, as fit in half an SM, or else in a whole one
  int warps_m = derived;
  int warps_n = derived;
  int warps_k = derived;
  int widen = derived;  // 0: FP8 is multiplied as it is
  int raster_group = 8;
  int pdl = 1;
};

struct MmaStreamKnobs : Knobs {
  static constexpr const Engine& engine = engines::mma_stream;

  int tile_m = 16;
  int tile_n = 32;
  int tile_k = derived;  // of a warp's step
  int warps = 8;
  int blocks_per_sm = derived;  // as many as fit
  int swap_ab = 0;              // the result's columns are the few
  int pdl = 1;
};

struct GeneralGemmKnobs : Knobs {
  static constexpr const Engine& engine = engines::general_gemm;

  int tile = derived;
  int pdl = 1;
  int split_k = 1;       // parts of K, whose sums further launches add
  int tile_n = derived;  // as `tile`, which is the rows
};

}  // namespace kiln
