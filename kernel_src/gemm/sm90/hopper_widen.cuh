// The Hopper mixed-input GEMM of 16-bit rows, A, and 8- or 4-bit weights, B. TMA brings both as they are
// stored. The weights are widened and scaled in registers, which wgmma takes only on its 64-row side, so the
// accumulators hold the tile transposed.
//
// Besides an epilogue (tile/epilogue.cuh), Config has, for example:
//
//   static constexpr int tile_m = 128, tile_n = 256, tile_k = 128, stages = 4, consumers = 2;
//   static constexpr int a_box = 32, b_box = 32, a_batched = 0b0;  // rows of a TMA box; as in tile/box.cuh
//   static constexpr int cluster = 2;  // neighbouring tiles that share the loads of their rows
//   static constexpr bool setmaxnreg = true;
//   struct B;     // an operand as tile/widen.cuh declares it, and `int batched`
//   struct Dual;  // the second weights of a dual GEMM, or else B
//
// Params has the tensor maps `a`, `b` and any `dual`, and the sizes `k` and `raster_group`.
#pragma once

#include "gemm/sm90/weight_scales.cuh"
#include "tile/box.cuh"
#include "tile/epilogue.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"
#include "tile/widen.cuh"

namespace kiln {

template <class Config>
class HopperWiden {
 public:
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using Origin = Position<Config::batch_axes>;
  using B = typename Config::B;
  using Element = typename B::Element;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(params.a);
      prefetch_tensor_map(params.b);
      shared.pipeline.init(1, consumer_warps * cluster);
      fence_mbarrier_init();
    }
    __syncthreads();
    cluster_sync_relaxed<cluster>();
    pdl_wait();

    const int warp = warp_index();
    if (warp >= consumer_warps) {
      if constexpr (Config::setmaxnreg) setmaxnreg_dec<40>();
      if (warp == consumer_warps && elect_one()) load_tiles(params, shared);
    } else {
      if constexpr (Config::setmaxnreg) setmaxnreg_inc<232>();
      multiply_tiles(params, shared);
    }
  }

 private:
  static constexpr int consumer_warps = 4 * Config::consumers, cluster = Config::cluster;
  static constexpr int slab_columns = 16 * consumer_warps;
  // The two weights of a dual GEMM take a slab each.
  static constexpr int slabs = Config::tile_n / slab_columns;
  static constexpr int duals = Epilogue::gemms;
  static constexpr int span = Config::tile_n / duals;
  static constexpr int bits = bits_of<typename B::Stored>;
  static constexpr int weight_bytes = Config::tile_k * bits / 8;
  // Scales that would round the elements are applied to each stage's own sums.
  static constexpr bool promotes = B::scaling == Scaling::sums;
  using Scales = WeightScales<Config, slabs, slab_columns>;
  // This much of K is widened while the tensor cores multiply the batch before.
  static constexpr int batch = 32;

  struct Stage {
    SharedTile<Element, Config::tile_m, Config::tile_k> a;
    SharedTile<u8, Config::tile_n, weight_bytes, lesser(weight_bytes, 128)> b;
  };
  struct Shared {
    Stage stages[Config::stages];
    Pipeline<Config::stages> pipeline;
  };
  using Sums = float[slabs][Config::tile_m / 2];
  // A batch of a lane's two columns in each slab, as stored and as widened.
  struct Stored {
    u32 pieces[slabs][2][bits / 4][4];
  };
  using Widened = u32[slabs][batch / 16][4];

  static int rank() { return blockIdx.x % cluster; }

  // Unless the compiler knows that a consumer's warp stays together, it serialises wgmma.
  template <bool IsWholeWarp>
  static void each_tile(const Params& params, auto visit) {
    auto schedule = gemm_schedule<Config, Config::tile_m, span * cluster>(params, Epilogue::extents(params),
                                                                          params.raster_group);
    const auto reaches = [&](unsigned tile) {
      return IsWholeWarp ? uniform(schedule.reaches(tile)) : schedule.reaches(tile);
    };
    for (unsigned tile = blockIdx.x / cluster; reaches(tile); tile += gridDim.x / cluster)
      visit(schedule[tile].moved(0, rank() * span));
  }

  static void load_tiles(const Params& params, Shared& shared) {
    PipelineState<Config::stages> state;
    each_tile<false>(params, [&](const Origin& origin) {
#pragma unroll 1
      for (unsigned k = origin.bounds.k_begin; k < origin.bounds.k_end; k += Config::tile_k) {
        state.wait_until_empty(shared.pipeline);
        load_stage(params, origin, k, shared.stages[state.stage], shared.pipeline.full[state.stage]);
        state.advance();
      }
    });
    pdl_launch_dependents();
    // A block must outlive the arrivals that the rest of its cluster makes on its barriers.
    if constexpr (cluster > 1) state.drain(shared.pipeline);
  }

  // TMA is slow to fill rows that lie outside a tensor. So a tile comes in several boxes, and those past the
  // end are left out: what stays in their place reaches only results that are dropped.
  static void load_stage(const Params& params, const Origin& origin, unsigned k, Stage& stage,
                         Mbarrier& full) {
    const int rows = boxed<Config::a_box>(origin.bounds.live_end - origin.row, Config::tile_m);
    const int columns = boxed<Config::b_box>(params.columns - origin.column, span);
    full.arrive_expect_tx(rows * Config::tile_k * sizeof(Element) + duals * columns * weight_bytes);
#pragma unroll
    for (int i = 0; i < span; i += Config::b_box) {
      if (i >= columns) break;
      const auto box = box_at<B::batched>(origin, origin.column + i, k / (8 / bits));
      load_boxes<1>(stage.b, i, params.b, box, full);
      if constexpr (duals > 1) load_boxes<1>(stage.b, span + i, params.dual, box, full);
    }
#pragma unroll
    for (int i = 0; i < Config::tile_m; i += Config::a_box) {
      if (i < rows)
        load_boxes<cluster>(stage.a, i, params.a, box_at<Config::a_batched>(origin, origin.row + i, k), full);
    }
  }

  template <int Box>
  static int boxed(int live, int most) {
    return divide_up<unsigned>(min(max(live, 0), most), Box) * Box;
  }

  template <int Sharers, class Tile, class Box>
  static void load_boxes(Tile& tile, int first_row, const TensorMap& map, const Box& box, Mbarrier& full) {
#pragma unroll
    for (int i = 0; i < Tile::boxes; ++i) {
      const u32 address = tile.box_address(i, first_row);
      if constexpr (Sharers == 1) {
        tma_load(address, map, box.moved(i * Tile::box_columns), full);
      } else if ((first_row / Config::a_box * Tile::boxes + i) % Sharers == rank()) {
        tma_load_multicast<Reuse::normal>(address, map, box.moved(i * Tile::box_columns), full,
                                          (1 << Sharers) - 1);
      }
    }
  }

  static void multiply_tiles(const Params& params, Shared& shared) {
    PipelineState<Config::stages> state;
    ThreadEpilogue<Config> epilogue(params);
    each_tile<true>(params, [&](const Origin& origin) {
      prefetch_inputs<Epilogue, Config::tile_m, span, 32 * consumer_warps>(params, origin, threadIdx.x);
      Sums sums = {};
      multiply(params, origin, shared, state, sums);
      store(origin, sums, epilogue);
    });
    epilogue.template store_partials<consumer_warps>();
  }

  // A lane's two rows of wgmma are neighbouring columns, so that it can store pairs.
  static int first_column() { return threadIdx.x / 4 * 2; }

  static void multiply(const Params& params, const Origin& origin, Shared& shared,
                       PipelineState<Config::stages>& state, Sums& sums) {
    const int begin = uniform(origin.bounds.k_begin), end = uniform(origin.bounds.k_end);
    if (begin == end) return;
    Scales scales;
    scales.fetch(params, origin.moved(0, first_column()), begin);
    int unreleased = 0;
#pragma unroll 1
    for (int first = begin; first < end; first += Config::tile_k) {
      scales.advance();
      scales.fetch(params, origin.moved(0, first_column()), first + Config::tile_k);
      const Stage& stage = shared.stages[state.stage];
      state.wait_until_full(shared.pipeline);
      Stored stored = read_batch(stage, 0);
      Sums partial;
#pragma unroll
      for (int k = 0; k < Config::tile_k; k += batch) {
        Widened weights;
        widen_batch(stored, k, scales, weights);
        if (k + batch < Config::tile_k) stored = read_batch(stage, k + batch);
        multiply_batch(stage, k, weights, promotes ? partial : sums);
        // The previous stage has been read once only the first batch of this one is pending.
        wgmma_wait<1>();
        if (!promotes && k == 0) release_if(first > begin, shared.pipeline.empty[unreleased]);
      }
      if constexpr (promotes) {
        wgmma_wait<0>();
        fence_operand(partial);
        release_if(true, shared.pipeline.empty[state.stage]);
        scales.promote(partial, sums);
      }
      unreleased = state.stage;
      state.advance();
    }
    if constexpr (!promotes) {
      wgmma_wait<0>();
      fence_operand(sums);
      release_if(true, shared.pipeline.empty[unreleased]);
    }
  }

  // A branch here would make the compiler serialise wgmma.
  static void release_if(bool condition, Mbarrier& empty) {
    if constexpr (cluster == 1) {
      empty.arrive_if(condition && lane_index() == 0);
    } else {
      empty.arrive_remote_if(condition && lane_index() < cluster, lane_index() % cluster);
    }
  }

  static Stored read_batch(const Stage& stage, int k) {
    Stored stored;
#pragma unroll
    for (int i = 0; i < 2 * slabs * bits / 4; ++i) {
      const int slab = i / 2 % slabs, half = i % 2, piece = i / (2 * slabs);
      load_shared(stage.b.address(first_column() + half, k * bits / 8 + 16 * piece) +
                      slab * slab_columns * stage.b.box_columns,
                  stored.pieces[slab][half][piece]);
    }
    return stored;
  }

  static void widen_batch(const Stored& stored, int k, const Scales& scales, Widened& weights) {
#pragma unroll
    for (int i = 0; i < 2 * slabs; ++i) {
      const int slab = i / 2, half = i % 2;
      u32 pairs[4];
      widen_own_pairs<Element, typename B::Stored>(stored.pieces[slab][half][0], lane_index() % 4, pairs);
      scales.apply(pairs, slab, half, k);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) weights[slab][pair / 2][pair % 2 * 2 + half] = pairs[pair];
    }
  }

  static void multiply_batch(const Stage& stage, int k, Widened& weights, Sums& sums) {
    fence_operand(weights);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < batch / 16 * slabs; ++i) {
      const int slab = i % slabs, slice = i / slabs;
      Wgmma<Element, Config::tile_m>::template multiply<false>(
          sums[slab], weights[slab][slice], stage.a.descriptor() + stage.a.step_to(0, k + 16 * slice),
          !promotes || k + slice > 0);
    }
    wgmma_commit();
  }

  static void store(const Origin& origin, const Sums& sums, ThreadEpilogue<Config>& epilogue) {
    const Origin corner = origin.moved(fragment_column(lane_index(), 0), first_column());
#pragma unroll
    for (int i = 0; i < Config::tile_m / 4; ++i) {
      // The branch also keeps the compiler from delaying the fused reductions, which would take registers.
      if (i > 0 && i % 4 == 0 && origin.row + 4 * i >= origin.bounds.row_end) break;
      const int upper = i / 2 * 4 + i % 2;
#pragma unroll
      for (int slab = 0; slab < slabs; slab += duals) {
        Strip<2> accumulators[duals];
#pragma unroll
        for (int dual = 0; dual < duals; ++dual)
          accumulators[dual] = {sums[slab + dual][upper], sums[slab + dual][upper + 2]};
        epilogue.template store<2>(corner.moved(fragment_column(0, upper), slab * slab_columns),
                                   accumulators);
      }
    }
  }
};

}  // namespace kiln
