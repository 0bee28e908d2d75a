// The persistent GEMM on tcgen05. One warp loads with TMA, one fetches any block scales, and one issues the
// MMAs. Eight warps move each finished tile from tensor memory to registers, which frees its accumulator
// at once, and then store it as Hopper's consumers do.
//
// Config has the members that gemm/sm90/hopper_gemm.cuh and gemm/scale_chunks.cuh list, and for example:
//
//   static constexpr int blocks = 2;            // a CTA pair; tile_m is 128 in each
//   static constexpr int accumulators = 2;
//   static constexpr int tensor_columns = 512;  // for those, and then for each stage's scales
//
// With FP4, its K counts bytes.
#pragma once

#include "gemm/scale_chunks.cuh"
#include "gemm/sm100/pair.cuh"
#include "gemm/sm90/producer.cuh"
#include "gemm/sm90/store_epilogue.cuh"
#include "ptx/tcgen05.cuh"

namespace kiln {

template <class Config>
class Sm100Gemm {
 public:
  using Params = typename Config::Params;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    const int warp = warp_index();
    set_up(params, shared, warp);
    if (warp < store_warps) {
      setmaxnreg_inc<232>();
      store_tiles(params, shared, warp);
    } else {
      setmaxnreg_dec<40>();
      if (warp == load_warp && elect_one()) load_operands(params, shared);
      if constexpr (Config::block_scales) {
        if (warp == scale_warp)
          load_all_scales<Config, Place>(params, ChunkProducer<Config>(params, shared.pipeline));
      }
      if (warp == mma_warp) multiply_tiles(params, shared);
      __syncwarp();
    }
    cluster_sync<blocks>();
    if (warp == mma_warp) {
      tensor_fence_after_sync();
      tensor_free<blocks>(shared.first_column, Config::tensor_columns);
    }
  }

 private:
  using Origin = Position<Config::batch_axes>;
  using Place = PairPlace<Config>;
  using Share = PairShare<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  using Instruction = TensorMma<Config::blocks, Config::tile_n, typename A::Element, typename B::Element,
                                A::transposed, B::transposed, Config::scale_block>;
  static constexpr int blocks = Config::blocks;
  static constexpr int store_warps = 8, load_warp = 8, scale_warp = 9, mma_warp = 10;
  static constexpr int instruction_k = wgmma_k<typename A::Element>;

  struct Shared {
    Stage<Share> stages[Config::stages];
    u8 staging[greater(store_warps * Config::warp_staging, 16)];
    ChunkPipeline<Config> pipeline;
    Pipeline<Config::accumulators> sums;
    u32 first_column;
  };

  // Warps w and w + 4 share a quarter of the lanes.
  struct StoredRows {
    static int place_of(int warp) { return warp % 4 * 2 + warp / 4; }
  };

  // In a pair, only the leading block issues MMAs. The other relays to it that its own stages are full.
  static void set_up(const Params& params, Shared& shared, int warp) {
    if (threadIdx.x == 0) {
      prefetch_tensor_map(params.a);
      prefetch_tensor_map(Share::B::map(params, 0, 0));
      shared.pipeline.init((Place::leads() ? blocks : 1) + (Config::block_scales ? 32 : 0), 1);
      shared.sums.init(1, store_warps * blocks);
      fence_mbarrier_init();
    }
    __syncwarp();
    cluster_sync_relaxed<blocks>();
    if (warp == mma_warp) tensor_allocate<blocks>(shared.first_column, Config::tensor_columns);
    __syncthreads();
  }

  static void load_operands(const Params& params, Shared& shared) {
    Producer<Share> producer(params, shared.stages, shared.pipeline);
    load_all_tiles<Config, typename Share::Place>(params, producer);
    producer.drain();
  }

  // For a barrier on which the other block may arrive.
  static void wait_for_pair(const Mbarrier& barrier, int parity) {
    if constexpr (blocks == 1) {
      barrier.wait(parity);
    } else {
      barrier.wait_for_cluster(parity);
    }
  }

  static void multiply_tiles(const Params& params, Shared& shared) {
    PipelineState<Config::stages> stage;
    PipelineState<Config::accumulators> sum;
    if constexpr (Config::group_form != GroupForm::none) pdl_wait();
    Place::each_tile(params, [&](const Origin& origin, int steps) {
      if (steps == 0) return;
      if (Place::leads()) wait_for_pair(shared.sums.empty[sum.stage], sum.phase ^ 1);
      int k_left = origin.bounds.k_end - origin.bounds.k_begin;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, k_left -= Config::tile_k) {
        wait_for_pair(shared.pipeline.full[stage.stage], stage.phase);
        prepare_stage(shared.stages[stage.stage], k_left);
        if (Place::leads()) {
          tensor_fence_after_sync();
          if (elect_one()) {
            multiply_stage(shared, stage.stage, shared.first_column + sum.stage * Config::tile_n, step > 0);
            tensor_commit<blocks>(shared.pipeline.empty[stage.stage]);
            if (step == steps - 1) tensor_commit<blocks>(shared.sums.full[sum.stage]);
          }
        } else if (elect_one()) {
          shared.pipeline.full[stage.stage].arrive_for_cluster(0);
        }
        stage.advance();
      }
      sum.advance();
    });
  }

  // Makes what ordinary stores wrote visible to the tensor cores. K past a group's end holds anything.
  static void prepare_stage(Stage<Share>& stage, int k_left) {
    if constexpr (Config::block_scales) fence_proxy_async();
    if constexpr (Config::group_form == GroupForm::packed_k) {
      if (k_left < Config::tile_k) {
        stage.a.tile.clear_rows_from(k_left);
        stage.b.tile.clear_rows_from(k_left);
      }
    }
    __syncwarp();
  }

  // Each stage has columns of its own for its scales, since the ISA does not order a copy after the MMA
  // before it.
  static void multiply_stage(const Shared& shared, int index, u32 sum, bool accumulate) {
    const Stage<Share>& stage = shared.stages[index];
    constexpr int b_chunks = divide_up(Config::tile_n, 128), chunk_columns = 4 * (1 + b_chunks);
    const u32 scales = shared.first_column + Config::accumulators * Config::tile_n +
                       index * Config::k_chunks * chunk_columns;
    if constexpr (Config::block_scales) {
#pragma unroll
      for (int k_chunk = 0; k_chunk < Config::k_chunks; ++k_chunk) {
        const u32 first = scales + k_chunk * chunk_columns;
        tensor_copy_scales<blocks>(first, shared.pipeline.a_scales[index].address(k_chunk, 0));
#pragma unroll
        for (int chunk = 0; chunk < b_chunks; ++chunk)
          tensor_copy_scales<blocks>(first + 4 + 4 * chunk,
                                     shared.pipeline.b_scales[index].address(k_chunk, 128 * chunk));
      }
    }
#pragma unroll
    for (int k = 0; k < Config::tile_k; k += instruction_k) {
      const u64 a = moved_descriptor(tensor_descriptor(stage.a.tile.descriptor()), stage.a.step_to(0, k));
      const u64 b = moved_descriptor(tensor_descriptor(stage.b.tile.descriptor()), stage.b.step_to(0, k));
      if constexpr (Config::block_scales) {
        const int block = k / instruction_k * Config::k_chunks;
        const u32 first = scales + block / 4 * chunk_columns;
        Instruction::multiply_scaled(sum, a, b, first, first + 4, block % 4, accumulate || k > 0);
      } else {
        Instruction::multiply(sum, a, b, accumulate || k > 0);
      }
    }
  }

  static void store_tiles(const Params& params, Shared& shared, int warp) {
    const int place = StoredRows::place_of(warp);
    StoreEpilogue<Config, StoredRows> writer(params, shared.staging + place * Config::warp_staging);
    PipelineState<Config::accumulators> state;
    pdl_wait();
    Place::each_tile(params, [&](const Origin& origin, int steps) {
      prefetch_inputs<typename Config::Epilogue, Config::tile_m, B::span, 32 * store_warps>(params, origin,
                                                                                            threadIdx.x);
      float sum[1][Config::tile_n / 2] = {};
      if (uniform(steps) > 0) {
        state.wait_until_full(shared.sums);
        tensor_fence_after_sync();
        tensor_load(shared.first_column + tensor_address(16 * place, state.stage * Config::tile_n), sum[0]);
        tensor_wait_for_loads();
        tensor_fence_before_sync();
        __syncwarp();
        if constexpr (blocks == 1) {
          shared.sums.empty[state.stage].arrive_if(lane_index() == 0);
        } else if (lane_index() == 0) {
          shared.sums.empty[state.stage].arrive_for_cluster(0);
        }
        state.advance();
      }
      writer.write(sum, origin.moved(16 * place, 0), false);
    });
    writer.finish();
  }
};

}  // namespace kiln
