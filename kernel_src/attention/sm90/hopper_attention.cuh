// Attention forward on Hopper: prefill and decoding, over dense, packed or paged keys.
//
// Warp-specialised, with ping-pong scheduling. A consumer warpgroup owns 64 rows. It issues one block's Q K^T
// and the previous block's P V together, and then takes the softmax while the next warpgroup has the tensor
// cores. The mainloop runs on from tile to tile, so a tile's end costs only its epilogue.
//
// Config has the members that work.cuh, scores.cuh and epilogue.cuh list, and:
//   using Element = bf16;  using ElementV = bf16;  using ElementP = bf16;  // Q and K; V as it is loaded; P
//   int warpgroups = 2, stages = 2, q_stages = 2, producer_registers = 40, consumer_registers = 232;
//   int piece_rows = 128;  // keys in one TMA copy
//   bool overlaps;         // a second P lets the softmax run under the warpgroup's own P V
//   bool widens_v, keys_read_once, dynamic_schedule, stale_values;  // the last: V may be NaN past a sequence
//   bool gathers;  PagePool k_pool(params, head), v_pool(params, head);
#pragma once

#include "attention/epilogue.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/forward_producer.cuh"
#include "tile/pingpong.cuh"

namespace kiln {

// The two GEMMs of one consumer warpgroup, and their accumulators.
template <class Config>
class AttentionGemms {
 public:
  using Shared = AttentionShared<Config>;
  using Element = typename Config::Element;
  static constexpr int mma_k = wgmma_k<Element>;

  static constexpr int key_steps = Config::tile_n / 16;

  AttentionGemms(Shared& shared, int warpgroup) : shared_(shared), warpgroup_(warpgroup) {}

  void wait_for_q() const { q_state_.wait_until_full(shared_.q_pipeline); }
  void wait_for_k() const { k_state_.wait_until_full(shared_.k_pipeline); }

  // S = Q K^T.
  void issue_qk() {
    using Mma = Wgmma<Element, Config::tile_n>;
    using Tile = typename Shared::QTile;
    const u64 q = shared_.q[q_state_.stage].descriptor() + warpgroup_ * Tile::step_to(64, 0);
    const u64 k = shared_.k[k_state_.stage].descriptor();
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < Config::head_size; column += mma_k) {
      Mma::template multiply<false, false>(s, q + Tile::step_to(0, column),
                                           k + Shared::KTile::step_to(0, column), column > 0);
    }
    wgmma_commit();
  }

  // `Pending` later GEMMs may still be running.
  template <int Pending>
  void wait_qk(bool closes_tile) {
    wgmma_wait<Pending>();
    fence_operand(s);
    release(shared_.k_pipeline, k_state_);
    if (closes_tile) release(shared_.q_pipeline, q_state_);
  }

  // O = P V, plus O if `accumulate`.
  void issue_pv(u32 (&p)[4 * key_steps], bool accumulate) {
    const auto& tile = shared_.operand_v(v_state_.stage);
    const u64 v = tile.descriptor();
    v_state_.wait_until_full(shared_.operand_v_pipeline());
    fence_operand(o);
    fence_operand(p);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      Wgmma<typename Config::ElementP, Config::value_columns>::template multiply<true>(
          o, p + 4 * step, v + tile.step_to(16 * step, 0), accumulate || step > 0);
    }
    wgmma_commit();
  }

  void wait_pv(u32 (&p)[4 * key_steps]) {
    wgmma_wait<0>();
    fence_operand(o);
    fence_operand(p);
    release(shared_.operand_v_pipeline(), v_state_);
  }

  void rescale_o(const float (&rescale)[2]) {
#pragma unroll
    for (int i = 0; i < Config::value_columns / 2; ++i) o[i] *= rescale[i / 2 % 2];
  }

  float s[Config::tile_n / 2] = {};
  float o[Config::value_columns / 2] = {};

 private:
  Shared& shared_;
  int warpgroup_;

  PipelineState<Config::q_stages> q_state_;
  PipelineState<Config::stages> k_state_;
  PipelineState<Config::stages> v_state_;
};

template <class Config>
class HopperAttention {
 public:
  using Params = typename Config::Params;
  using Shared = AttentionShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.init();
    }
    __syncthreads();
    pdl_wait();

    const int warp = warp_index();
    if (warp >= Shared::consumer_warps) {
      if constexpr (Config::consumer_registers > 0) setmaxnreg_dec<Config::producer_registers>();
      produce<Config>(params, shared, warp - Shared::consumer_warps);
    } else {
      if constexpr (Config::consumer_registers > 0) setmaxnreg_inc<Config::consumer_registers>();
      AttentionEpilogue<Config>::template fill_spare_rows<Shared::consumer_warps>(params);
      HopperAttention(params, shared, warp).consume();
    }
  }

 private:
  using Probabilities = typename OnlineSoftmax<Config>::Probabilities;

  HopperAttention(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        pingpong_(warp / 4),
        queue_(shared),
        gemms_(shared, warp / 4),
        epilogue_(params, warp) {
    if constexpr (!Config::scales_by_head) scale_ = Config::score_scale(params, 0, 0);
  }

  void consume() {
    if (open_tile()) mainloop();
    epilogue_.finish();
  }

  void mainloop() {
    Probabilities p;
    float rescale[2];

    pingpong_.begin();
    gemms_.wait_for_k();
    pingpong_.wait();
    gemms_.issue_qk();
    pingpong_.pass();
    gemms_.template wait_qk<0>(is_last_block());
    cap_and_mask<false>();
    softmax_step(true, p, rescale);

    bool accumulate = false;
    OnlineSoftmax<Config> closed;
    int closed_slot;
    while (true) {
      if constexpr (Config::overlaps && !Config::has_score_function && !Config::has_dropout)
        unmasked_mainloop(p, accumulate);
      const bool closes_tile = is_last_block();
      ++blocks_.first;
      if (closes_tile) {
        closed = softmax_;
        closed_slot = queue_.slot();
        queue_.advance();
        if (!open_tile()) break;
      }

      Probabilities next_p;
      const bool rescales = step<false>(p, accumulate, closes_tile, next_p, rescale);
      if (closes_tile) {
        store_tile(closed_slot, closed);
      } else if (rescales) {
        gemms_.rescale_o(rescale);
      }
#pragma unroll
      for (int i = 0; i < Config::tile_n / 4; ++i) p[i] = next_p[i];
      accumulate = !closes_tile;
    }
    gemms_.issue_pv(p, accumulate);
    gemms_.wait_pv(p);
    store_tile(closed_slot, closed);
  }

  // The blocks that need no mask, and neither open nor end a tile. They go in pairs, so that the two buffers
  // of P swap roles and are not copied. They do not count their keys, which a score function and dropout
  // need.
  void unmasked_mainloop(Probabilities& p, bool& accumulate) {
    if (blocks_.first + 1 < unmasked_blocks_.first) return;
    const int end = min(unmasked_blocks_.end, blocks_.end - 1);
#pragma unroll 1
    for (; blocks_.first + 2 < end; blocks_.first += 2) {
      Probabilities other_p;
      float rescale[2];
      if (step<true>(p, accumulate, false, other_p, rescale)) gemms_.rescale_o(rescale);
      if (step<true>(other_p, true, false, p, rescale)) gemms_.rescale_o(rescale);
      accumulate = true;
    }
  }

  // Adds the previous block's P V to O, and computes this block's P. Returns as softmax_step().
  template <bool IsUnmasked>
  bool step(Probabilities& p, bool accumulate, bool opens_tile, Probabilities& next_p, float (&rescale)[2]) {
    gemms_.wait_for_k();
    pingpong_.wait();
    gemms_.issue_qk();
    gemms_.issue_pv(p, accumulate);
    pingpong_.pass();
    gemms_.template wait_qk<1>(!IsUnmasked && is_last_block());
    cap_and_mask<IsUnmasked>();
    if constexpr (!Config::overlaps) gemms_.wait_pv(p);
    const bool rescales = softmax_step(opens_tile, next_p, rescale);
    if constexpr (Config::overlaps) {
      fence_operand(next_p);
      gemms_.wait_pv(p);
    }
    return rescales;
  }

  bool open_tile() {
    blocks_ = queue_.blocks();
    if (blocks_.empty()) return false;
    unmasked_blocks_ = {uniform(queue_.work().unmasked_blocks.first),
                        uniform(queue_.work().unmasked_blocks.end)};
    softmax_ = {};
    if constexpr (Config::scales_by_head)
      scale_ = Config::score_scale(params_, queue_.work().sequence, queue_.work().head);
    fetch_bias(blocks_.first);
    gemms_.wait_for_q();
    return true;
  }

  void fetch_bias(int block) {
    if constexpr (Config::stages_bias) {
      const Work& work = queue_.work();
      shared_.bias[epilogue_.first_row() / 16].fetch(params_, [&](int row) {
        const unsigned tile_row = epilogue_.first_row() + row;
        return ScoreAt{{work.sequence, work.head + static_cast<int>(min(tile_row / Config::tile_queries,
                                                                        Config::pack - 1U))},
                       work.queries.first + static_cast<int>(tile_row % Config::tile_queries),
                       block * Config::tile_n};
      });
    }
  }

  bool is_last_block() const { return blocks_.first + 1 == blocks_.end; }

  template <bool IsUnmasked>
  void cap_and_mask() {
    apply_softcap<Config>(params_, scale_, gemms_.s);
    if constexpr (Config::stages_bias) {
      shared_.bias[epilogue_.first_row() / 16].add_to(gemms_.s, capped_scale<Config>(params_, scale_));
      if (!is_last_block()) fetch_bias(blocks_.first + 1);
    }
    apply_score_function<Config>(params_, queue_.work(), blocks_.first, epilogue_.first_row(), scale_,
                                 gemms_.s);
    if (!IsUnmasked && !unmasked_blocks_.contains(blocks_.first))
      mask_scores<Config>(params_, queue_.work(), blocks_.first, epilogue_.first_row(), gemms_.s);
  }

  // Returns whether O must be multiplied by `rescale`.
  bool softmax_step(bool opens_tile, Probabilities& p, float (&rescale)[2]) {
    const bool rescales =
        softmax_.update(gemms_.s, softmax_scale<Config>(params_, scale_), opens_tile, p, rescale);
    drop_probabilities<Config>(params_, queue_.work(), blocks_.first, epilogue_.first_row(), p);
    return rescales;
  }

  void store_tile(int slot, const OnlineSoftmax<Config>& softmax) {
    epilogue_.store(shared_.work[slot], softmax, gemms_.o);
    queue_.release(slot);
  }

  const Params& params_;
  Shared& shared_;
  PingPongBarrier<Config::warpgroups> pingpong_;
  WorkReader<Shared> queue_;
  AttentionGemms<Config> gemms_;
  AttentionEpilogue<Config> epilogue_;
  OnlineSoftmax<Config> softmax_;
  float scale_;
  Interval blocks_;  // from the current block to the tile's end
  Interval unmasked_blocks_;
};

}  // namespace kiln
