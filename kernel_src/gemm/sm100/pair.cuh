// A block's place in its CTA pair, which multiplies a tile of 256 rows together. Each block holds its own 128
// rows of A and of the result, and half of B. With Config::blocks = 1, a block is a pair by itself.
#pragma once

#include "gemm/sm90/stage.cuh"

namespace kiln {

template <class Config>
struct PairPlace {
  static constexpr int blocks = Config::blocks;

  static int rank() { return blockIdx.x % blocks; }
  static bool leads() { return rank() == 0; }
  static unsigned index() { return blockIdx.x / blocks; }
  static unsigned count() { return gridDim.x / blocks; }

  static auto schedule(const typename Config::Params& params) {
    return gemm_schedule<Config, Config::tile_m * blocks, Config::B::span>(params, Config::extents(params),
                                                                           params.raster_group);
  }

  template <class Schedule>
  static auto own_tile(const typename Config::Params& /*params*/, const Schedule& schedule, unsigned index) {
    return schedule[index].moved(rank() * Config::tile_m, 0);
  }

  // Calls visit(origin, steps) for each of the block's tiles.
  template <class Visit>
  static void each_tile(const typename Config::Params& params, Visit visit) {
    auto tiles = schedule(params);
    for (unsigned tile = index(); tiles.reaches(tile); tile += count()) {
      const auto origin = own_tile(params, tiles, tile);
      visit(origin, steps_of<Config>(origin.bounds));
    }
  }
};

// The GEMM as a block's producer sees it. The halves of a dual GEMM's B are its two weights.
template <class Config>
struct PairShare : Config {
  static constexpr bool halves_columns = Config::blocks == 2 && Config::Epilogue::gemms == 1;

  struct B : Config::B {
    static constexpr int extent = Config::B::extent / Config::blocks;
    static constexpr int span = lesser(extent, Config::B::span);
    static const TensorMap& map(const typename Config::Params& params, int dual, int outer) {
      return Config::B::map(params, dual + PairPlace<Config>::rank(), outer);
    }
  };

  struct Place : PairPlace<Config> {
    template <class Schedule>
    static auto own_tile(const typename Config::Params& params, const Schedule& schedule, unsigned index) {
      return PairPlace<Config>::own_tile(params, schedule, index)
          .moved(0, halves_columns ? PairPlace<Config>::rank() * B::span : 0);
    }
  };
};

}  // namespace kiln
