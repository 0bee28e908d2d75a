// Attention forward with mma.sync and cp.async, on any GPU from Ampere on: prefill and decoding, over dense,
// packed or paged keys, in 16 bits or FP8.
//
// A block takes one tile, and all of its warps both load and multiply. Several blocks share an SM where they
// fit, so that one's softmax runs under another's GEMMs.
//
// Config has the members that work.cuh, scores.cuh and epilogue.cuh list, and:
//   using Element = bf16;  using ElementKv = bf16;  using ElementP = bf16;
//   auto* q(params, RowIndex), k(...), v(...), qv(...);  bool has_qv;  // qv needs two stages
//   int m_tiles = 2, stages = 2, q_vector = 8, k_vector = 8, v_vector = 8;  // a vector: elements in a copy
//   bool q_in_registers, promotes, is_capped;  // promotes: FP8 P V is accumulated in f32 between blocks
//   bool scaled_mma;  // SM120's instruction for FP8
#pragma once

#include "attention/epilogue.cuh"
#include "attention/scores.cuh"
#include "attention/sm80/forward_gemms.cuh"

namespace kiln {

template <class Config>
class MmaAttention {
 public:
  using Params = typename Config::Params;
  using Shared = MmaAttentionShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    pdl_wait();
    const TileScheduler<Config> scheduler(params);
    AttentionEpilogue<Config>::template fill_spare_rows<Config::threads / 32>(params);
    if (Config::packed_queries && params.sequences == 0) return;
    for (unsigned index = blockIdx.x;; index += gridDim.x) {
      const Work work = scheduler[index];
      if (threadIdx.x == 0) shared.work = work;
      __syncthreads();
      if (work.queries.empty()) {
        // Its partial amaxes must still be written.
        for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
          AttentionEpilogue<Config>(params, m_tile_index(m_tile)).finish(index);
      } else {
        MmaAttention attention(params, shared, work);
        attention.mainloop(work);
        attention.store(index);
      }
      // Only a cap on SMs leaves fewer blocks than tiles.
      if (!Config::is_capped || index + gridDim.x >= scheduler.order().count()) break;
      __syncthreads();
    }
  }

 private:
  static constexpr int m_tiles = Config::m_tiles;
  static constexpr int stages = Config::stages;

  MmaAttention(const Params& params, Shared& shared, const Work& work)
      : params_(params),
        shared_(shared),
        k_loader_(params, work),
        v_loader_(params, work),
        gemms_(shared, threadIdx.x / 32) {
    scale_ = Config::score_scale(params, work.sequence, work.head);
  }

  void mainloop(const Work& work) {
    const Interval& blocks = shared_.work.blocks;
    load_q<Config>(params_, shared_, work);
    cp_async_commit();
    if constexpr (stages == 1) {
      load_k(blocks.first, 0);
      cp_async_commit();
    }
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) load_kv(blocks.first + stage, blocks.end, stage);
    if constexpr (Config::q_in_registers) {
      await<greater(stages - 1, 1)>();
      gemms_.load_q_fragments();
    }

    int stage = 0;
    int block = blocks.first;
#pragma unroll 1
    do {
      // With one stage, V loads under Q K^T and the next K under P V. More stages save a barrier.
      await<greater(stages - 2, 0)>();
      if constexpr (stages == 1) {
        load_v(block, 0);
        cp_async_commit();
      } else {
        load_kv(block + stages - 1, blocks.end, stage == 0 ? stages - 1 : stage - 1);
      }
      gemms_.compute_qk(stage);
      softmax_step(block, block == blocks.first);
      if constexpr (stages == 1) {
        await<0>();
        if (block + 1 < blocks.end) load_k(block + 1, 0);
        cp_async_commit();
      }
      gemms_.add_pv(stage);
      stage = stage == stages - 1 ? 0 : stage + 1;
    } while (++block < blocks.end);
    pdl_launch_dependents();
  }

  void store(unsigned tile) {
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile) {
      AttentionEpilogue<Config> epilogue(params_, m_tile_index(m_tile));
      epilogue.store(shared_.work, softmax_[m_tile], gemms_.o[m_tile],
                     threadIdx.x / 32 % Config::value_slices);
      epilogue.finish(tile);
    }
  }

  void load_k(int block, int stage) { k_loader_.load(shared_.work, block, shared_.k[stage]); }
  void load_v(int block, int stage) { v_loader_.load(shared_.work, block, shared_.v[stage]); }

  void load_kv(int block, int end, int stage) {
    if (block < end) {
      load_k(block, stage);
      load_v(block, stage);
    }
    cp_async_commit();
  }

  // Its barrier also says that every warp has finished with the tiles that it read before.
  template <int Pending>
  static void await() {
    cp_async_wait<Pending>();
    __syncthreads();
  }

  void softmax_step(int block, bool is_first) {
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile) {
      apply_softcap<Config>(params_, scale_, gemms_.s[m_tile]);
      apply_score_function<Config>(params_, shared_.work, block, 16 * m_tile_index(m_tile), scale_,
                                   gemms_.s[m_tile]);
    }
    if (!shared_.work.unmasked_blocks.contains(block)) {
#pragma unroll
      for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
        mask_scores<Config>(params_, shared_.work, block, 16 * m_tile_index(m_tile), gemms_.s[m_tile]);
    }
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile) {
      float rescale[2];
      const bool rescales = softmax_[m_tile].update(gemms_.s[m_tile], softmax_scale<Config>(params_, scale_),
                                                    is_first, gemms_.p[m_tile], rescale);
      drop_probabilities<Config>(params_, shared_.work, block, 16 * m_tile_index(m_tile), gemms_.p[m_tile]);
      if (!rescales) continue;
#pragma unroll
      for (int i = 0; i < Config::value_columns / 2; ++i) gemms_.o[m_tile][i] *= rescale[i / 2 % 2];
    }
  }

  static int m_tile_index(int m_tile) { return threadIdx.x / 32 / Config::value_slices * m_tiles + m_tile; }

  const Params& params_;
  Shared& shared_;
  KvLoader<Config, false> k_loader_;
  KvLoader<Config, true> v_loader_;
  MmaAttentionGemms<Config> gemms_;
  OnlineSoftmax<Config, /*KeepsOffsets=*/false> softmax_[m_tiles];
  float scale_;
};

}  // namespace kiln
