// Attention forward on Hopper for heads whose O does not fit one warpgroup's registers: latent attention
// (MLA), and head size 512.
//
// Two consumer warpgroups share a tile of 64 rows, and each owns half of O's columns. The first also computes
// S and the softmax, and hands P to the second, thread by thread, through shared memory.
//
// Config has the members that hopper_attention.cuh lists for the producers, and `bool has_qv`.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/forward_producer.cuh"

namespace kiln {

template <class Config>
class HopperWideAttention {
 public:
  using Params = typename Config::Params;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.handover.init(4, 4);
      shared.tiles.init();
    }
    __syncthreads();
    pdl_wait();

    const int warp = warp_index();
    if (warp >= Tiles::consumer_warps) {
      setmaxnreg_dec<40>();
      produce<Config>(params, shared.tiles, warp - Tiles::consumer_warps);
    } else {
      setmaxnreg_inc<232>();
      AttentionEpilogue<Config>::template fill_spare_rows<Tiles::consumer_warps>(params);
      HopperWideAttention(params, shared, warp).consume();
    }
  }

 private:
  using Tiles = AttentionShared<Config>;
  using Element = typename Config::Element;
  using Softmax = OnlineSoftmax<Config>;
  using Probabilities = typename Softmax::Probabilities;
  static constexpr int key_steps = Config::tile_n / 16;

  struct Shared {
    Tiles tiles;
    alignas(16) u32 p[key_steps][warpgroup_threads][4];
    float2 rescale[warpgroup_threads];
    Pipeline<1> handover;
  };

  HopperWideAttention(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        tiles_(shared.tiles),
        slice_(warp / 4),
        queue_(shared.tiles),
        epilogue_(params, warp % 4) {}

  void consume() {
    for (Interval blocks = queue_.blocks(); !blocks.empty(); queue_.advance(), blocks = queue_.blocks()) {
      Softmax softmax;
#pragma unroll 1
      for (int block = blocks.first; block < blocks.end; ++block) {
        Probabilities p;
        float rescale[2] = {1, 1};
        if (slice_ == 0) {
          take_softmax(block, block == blocks.first, softmax, p, rescale);
          send(p, rescale);
        } else {
          receive(p, rescale);
        }
        release(tiles_.k_pipeline, k_state_);
        if (block + 1 == blocks.end) release(tiles_.q_pipeline, q_state_);
        add_pv(p, rescale, block > blocks.first);
      }
      share_statistics(softmax);
      epilogue_.store(queue_.work(), softmax, o_, slice_);
      queue_.release(queue_.slot());
    }
    epilogue_.finish(2 * blockIdx.x + slice_);
  }

  void take_softmax(int block, bool is_first, Softmax& softmax, Probabilities& p, float (&rescale)[2]) {
    float s[Config::tile_n / 2] = {};
    q_state_.wait_until_full(tiles_.q_pipeline);
    k_state_.wait_until_full(tiles_.k_pipeline);
    if constexpr (Config::has_qv) v_state_.wait_until_full(tiles_.v_pipeline);
    wgmma_fence();
    issue_scores<Config::head_size, 0>(s, tiles_.k[k_state_.stage]);
    if constexpr (Config::has_qv)
      issue_scores<Config::value_size, 64 * Tiles::KTile::boxes>(s, tiles_.v[v_state_.stage]);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(s);

    softmax_of_block(params_, queue_.work(), block, epilogue_.first_row(), is_first, s, softmax, p, rescale);
  }

  // The queries' part starts at `FirstColumn` of their tile.
  template <int Size, int FirstColumn, class Keys>
  void issue_scores(float (&s)[Config::tile_n / 2], const Keys& keys) const {
    u64 q = tiles_.q[0].descriptor();
    // Otherwise the descriptor of every step would be kept in registers for the whole tile.
    fence_operand(q);
    const u64 k = keys.descriptor();
#pragma unroll
    for (int column = 0; column < Size; column += 16) {
      Wgmma<Element, Config::tile_n>::template multiply<false, false>(
          s, moved_descriptor(q, Tiles::QTile::step_to(0, FirstColumn + column)),
          moved_descriptor(k, Keys::step_to(0, column)), FirstColumn + column > 0);
    }
  }

  void add_pv(Probabilities& p, const float (&rescale)[2], bool accumulate) {
    if (__any_sync(full_mask, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < Config::value_columns / 2; ++i) o_[i] *= rescale[i / 2 % 2];
    }
    using VTile = typename Tiles::VTile;
    const u64 v = tiles_.v[v_state_.stage].descriptor() + slice_ * VTile::step_to(0, Config::value_columns);
    v_state_.wait_until_full(tiles_.v_pipeline);
    fence_operand(o_);
    fence_operand(p);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      Wgmma<Element, Config::value_columns>::template multiply<true>(
          o_, p + 4 * step, v + VTile::step_to(16 * step, 0), accumulate || step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(o_);
    fence_operand(p);
    release(tiles_.v_pipeline, v_state_);
  }

  static int thread() { return threadIdx.x % warpgroup_threads; }

  void send(const Probabilities& p, const float (&rescale)[2]) {
    handover_.wait_until_empty(shared_.handover);
#pragma unroll
    for (int i = 0; i < key_steps; ++i)
      store_shared(shared_address(shared_.p[i][thread()]),
                   {p[4 * i], p[4 * i + 1], p[4 * i + 2], p[4 * i + 3]});
    shared_.rescale[thread()] = {rescale[0], rescale[1]};
    handover_.publish_as_warp(shared_.handover);
    handover_.advance();
  }

  void receive(Probabilities& p, float (&rescale)[2]) {
    handover_.wait_until_full(shared_.handover);
#pragma unroll
    for (int i = 0; i < key_steps; ++i)
      load_shared(shared_address(shared_.p[i][thread()]), reinterpret_cast<u32(&)[4]>(p[4 * i]));
    const float2 factors = shared_.rescale[thread()];
    rescale[0] = factors.x;
    rescale[1] = factors.y;
    handover_.release_as_warp(shared_.handover);
    handover_.advance();
  }

  // They take the same way as P.
  void share_statistics(Softmax& softmax) {
    Probabilities maxima = {__float_as_uint(softmax.row_max[0]), __float_as_uint(softmax.row_max[1])};
    slice_ == 0 ? send(maxima, softmax.row_sum) : receive(maxima, softmax.row_sum);
    softmax.row_max[0] = __uint_as_float(maxima[0]);
    softmax.row_max[1] = __uint_as_float(maxima[1]);
  }

  const Params& params_;
  Shared& shared_;
  Tiles& tiles_;
  int slice_;  // of O's columns
  WorkReader<Tiles> queue_;
  AttentionEpilogue<Config> epilogue_;
  PipelineState<1> q_state_, handover_;
  PipelineState<Config::stages> k_state_, v_state_;
  float o_[Config::value_columns / 2] = {};
};

}  // namespace kiln
