// The attention engines and their knobs. Each engine's file gives its knobs' names and ranges.
#pragma once

#include "jit/engines/engine.h"

namespace kiln {

namespace engines {
extern const Engine hopper_attention, hopper_wide_attention, sm100_attention, mma_attention, sm120_attention,
    hopper_backward, mma_backward, merge;
}  // namespace engines

struct HopperAttentionKnobs : Knobs {
  static constexpr const Engine& engine = engines::hopper_attention;
  // How blocks come by their tiles: one each; every gridDim.x-th; or the next that a counter hands out.
  enum Schedule { one_tile, strided, dynamic };

  int tile_m = 128;  // rows: queries times packed heads
  int tile_n = 64;   // keys
  int stages = 2;    // of K and of V
  int q_stages = 1;
  int overlap = derived;   // a warpgroup takes the softmax under its own PV GEMM
  int widen = 0;           // FP8 V is widened once, into the workspace, and not by every tile
  int pack_gqa = derived;  // query heads of one KV head that share a tile
  int split_kv = 1;
  int schedule = one_tile;
  int section = 1;      // heads or packs whose tiles are walked together, for L2
  int evict_first = 0;  // K and V are read once, and should leave L2 first
  int pdl = 1;          // programmatic dependent launch (PDL)
};

struct HopperWideAttentionKnobs : Knobs {
  static constexpr const Engine& engine = engines::hopper_wide_attention;

  int tile_n = 64;
  int pack_gqa = derived;
  int split_kv = 1;
  int section = 1;
  int evict_first = 0;
  int pdl = 1;
};

struct Sm100AttentionKnobs : Knobs {
  static constexpr const Engine& engine = engines::sm100_attention;

  int tile_m = 256;
  int tile_n = derived;  // the most that fit
  int stages = 2;
  int pack_gqa = derived;
  int split_kv = 1;
  int schedule = HopperAttentionKnobs::one_tile;
  int section = 1;
  int pdl = 1;
};

struct MmaAttentionKnobs : Knobs {
  static constexpr const Engine& engine = engines::mma_attention;

  int tile_m = 64;
  int tile_n = 64;
  int warps = derived;
  int blocks_per_sm = derived;
  int stages = derived;
  int q_in_registers = derived;
  int promote = derived;  // each block's PV in FP8 is added in f32
  int pack_gqa = derived;
  int split_kv = 1;
  int section = 1;
  int pdl = 0;  // early blocks crowd onto the SMs that fall idle first, which cost up to 40% on an H100
};

struct Sm120AttentionKnobs : MmaAttentionKnobs {
  static constexpr const Engine& engine = engines::sm120_attention;

  int transposes_bytes = 1;  // ldmatrix transposes V's bytes; or else pairs of them, which are then shuffled
};

struct HopperBackwardKnobs : Knobs {
  static constexpr const Engine& engine = engines::hopper_backward;

  int add_dq = 0;       // the launch for dK adds to dQ, which otherwise has a launch of its own
  int tile_m = 128;     // resident keys
  int tile_n = 32;      // streamed queries
  int dq_tile_m = 128;  // the same for dQ's own launch: resident queries
  int dq_tile_n = 32;   // and streamed keys
  int stages = 4;       // of each streamed operand, as far as they fit
  int resident_stages = 1;
  int separate_dv = derived;  // dK and dV have a launch each
  int split_heads = 1;        // blocks that share a KV head's query heads
  int section_tiles = 1;      // tiles that are walked together, rounded up to whole heads
  int pdl = 1;
};

struct MmaBackwardKnobs : Knobs {
  static constexpr const Engine& engine = engines::mma_backward;
  // Where dQ comes from: a launch of its own; or the launch for dK and dV, which adds to it one float or
  // four at a time.
  enum QueryGradient { own_launch, added_singly, added_in_fours };

  int tile_m = 64;  // resident rows
  int tile_n = 16;  // streamed columns
  int add_dq = derived;
  int split_heads = 1;
  int section_tiles = 1;
  int pdl = 1;
};

struct MergeKnobs : Knobs {
  static constexpr const Engine& engine = engines::merge;
};

}  // namespace kiln
