// The shared memory of Hopper's attention kernel, through which its warps pass everything.
#pragma once

#include "attention/sm90/staged_bias.cuh"
#include "attention/sm90/work_queue.cuh"
#include "attention/work.cuh"
#include "tile/several.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

template <class Config>
struct AttentionShared {
  using Element = typename Config::Element;
  using ElementV = typename Config::ElementV;  // as it is loaded

  static constexpr int consumer_warps = 4 * Config::warpgroups;
  // The producer warpgroup: one warp schedules tiles and loads Q, and two load K and V. With FP8 V, one loads
  // both and two widen V.
  static constexpr int producer_warps = Config::widens_v ? 4 : 3;
  // One tile is being stored, one computed, and the next loaded.
  static constexpr int queue_slots = 3;

  // TMA fills the columns past a head's size with zeros.
  template <class Type, int Rows, int HeadSize>
  using Heads = SharedTile<Type, Rows, divide_up(HeadSize, 128 / sizeof(Type)) * 128 / sizeof(Type)>;
  using KTile = Heads<Element, Config::tile_n, Config::head_size>;
  // Any qv follows Q's boxes.
  using QTile = Heads<Element, Config::tile_m,
                      KTile::boxes * KTile::box_columns + (Config::has_qv ? Config::value_size : 0)>;
  using VTile = Heads<ElementV, Config::tile_n, Config::value_size>;
  // FP8 V is widened to f16. An FP8 wgmma would need V transposed and P in FP8, and accumulates with too few
  // bits for a long row; mending that costs more than the faster GEMM gains.
  using WideVTile = Heads<f16, Config::tile_n, Config::value_size>;

  // So many `readers` release each stage. Any `other_warps` follow the queue too.
  void init(int readers = Config::warpgroups, int other_warps = 0) {
    queue.init(1, consumer_warps + producer_warps - 1 + other_warps);
    q_pipeline.init(1, readers);
    k_pipeline.init(1, readers);
    v_pipeline.init(1, Config::widens_v ? 2 : readers);
    wide_v_pipeline.init(2, readers);
    ragged_v.init(1);
    tile_ending.init(1);
    fence_mbarrier_init();
  }

  // V as the tensor cores read it.
  const auto& operand_v(int slot) const {
    if constexpr (Config::widens_v) {
      return wide_v[slot];
    } else {
      return v[slot];
    }
  }
  Pipeline<Config::stages>& operand_v_pipeline() { return Config::widens_v ? wide_v_pipeline : v_pipeline; }

  QTile q[Config::q_stages];
  KTile k[Config::stages];
  VTile v[Config::stages];
  Choose<Config::widens_v, WideVTile, u8> wide_v[Config::stages];
  [[no_unique_address]] Several<StagedBias<Config, false>, Config::stages_bias ? consumer_warps : 0> bias;

  Work work[queue_slots];
  Pipeline<queue_slots> queue;
  Pipeline<Config::q_stages> q_pipeline;
  Pipeline<Config::stages> k_pipeline;
  Pipeline<Config::stages> v_pipeline;
  Pipeline<Config::stages> wide_v_pipeline;
  Mbarrier ragged_v;
  Mbarrier tile_ending;  // lets a dynamic schedule take the next tile
};

}  // namespace kiln
