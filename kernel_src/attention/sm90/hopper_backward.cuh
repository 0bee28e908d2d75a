// Attention backward on Hopper.
//
// A block keeps a tile of K and V resident and streams Q and dO past it, which gives dK and dV; or the
// reverse, which gives dQ. A consumer warpgroup owns 64 resident rows. In its ping-pong turn it issues one
// block's gradient GEMMs and the next block's S and dP, and it computes P and dS during the next warpgroup's
// turn.
//
// Config has the members that backward_work.cuh and scores.cuh list, and:
//   bool writes_dbias, has_additive_function;  // the score function's slope is 1, and there is no softcap
//   using Element = bf16;  auto* dq(params, RowIndex), dk(params, RowIndex), dv(params, RowIndex);
//   int warpgroups = 2, tile_n = 64, head_columns = 128, value_columns = 128;  // head sizes padded to 32
//   int resident_stages = 1, qk_stages = 3, vdo_stages = 2;
//   int producer_registers = 24, consumer_registers = 240;
//   bool kv_resident, computes_dqk, computes_dv;  // dqk is dK if K and V are resident, and else dQ
//   bool adds_dq;  // to the workspace, in no fixed order. It needs both warpgroups' dS, so it runs one block
//                  // late, and the ping-pong barrier alone guards the two buffers of dS
#pragma once

#include "attention/backward_scores.cuh"
#include "attention/sm90/backward_gemms.cuh"
#include "attention/sm90/backward_producer.cuh"
#include "attention/store_row.cuh"
#include "tile/pingpong.cuh"

namespace kiln {

template <class Config>
class HopperBackward {
 public:
  using Params = typename Config::Params;
  using Shared = BackwardShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(params.resident_qk);
      prefetch_tensor_map(params.resident_vdo);
      prefetch_tensor_map(params.streamed_qk);
      prefetch_tensor_map(params.streamed_vdo);
      shared.init();
    }
    __syncthreads();
    pdl_wait();

    const int warp = warp_index();
    if (warp >= Shared::consumer_warps) {
      setmaxnreg_dec<Config::producer_registers>();
      if (warp == Shared::consumer_warps) {
        schedule_and_load_resident<Config>(params, shared);
      } else if (warp == Shared::consumer_warps + 1) {
        load_streamed<Config, true>(params, shared);
      } else if (warp == Shared::consumer_warps + 2) {
        load_streamed<Config, false>(params, shared);
      }
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      HopperBackward(params, shared, warp).consume();
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int count = Config::tile_n / 2;

  HopperBackward(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        queue_(shared),
        pingpong_(warp / 4),
        gemms_(shared, warp) {}

  void consume() {
    pingpong_.begin();
    for (; !queue_.blocks().empty(); queue_.advance()) {
      if constexpr (!Config::kv_resident)
        row_stats_ = {params_, queue_.work(), resident_row(fresh_lane_index(), 0)};
      mainloop();
      store_gradients();
      queue_.release(queue_.slot());
    }
    // Shared memory must outlive the copies that read it.
    if constexpr (Config::adds_dq) tma_store_wait<0>();
  }

  void mainloop() {
    gemms_.wait_for_resident();
    pingpong_.wait();
    gemms_.template issue_s<false>();
    gemms_.issue_dp();
    pingpong_.pass();
    if constexpr (Config::stages_bias) fetch_bias(gemms_.header());
    bool is_first = true;
    while (!softmax_backward()) {
      pingpong_.wait();
      issue_gradients(is_first);
      gemms_.template issue_s<true>();
      gemms_.template wait_gradients<1>();
      gemms_.issue_dp();
      pingpong_.pass();
      is_first = false;
    }
    if constexpr (!Config::adds_dq) gemms_.release_resident();
    pingpong_.wait();
    issue_gradients(is_first);
    pingpong_.pass();
    gemms_.template wait_gradients<0>();

    if constexpr (Config::adds_dq) {
      pingpong_.wait();
      gemms_.issue_dq();
      pingpong_.pass();
      gemms_.template wait_dq<0>();
      gemms_.release_resident();
      gemms_.add_dq(params_.dq_accum, published_slot_, true);
    }
  }

  void issue_gradients(bool is_first) {
    // Before a tile's first block there is no dS. A branch around the GEMM would cost more than it does.
    if constexpr (Config::adds_dq) {
      gemms_.issue_dq();
      gemms_.publish_ds();
    }
    gemms_.issue_gradients(!is_first);
    if constexpr (Config::adds_dq) {
      gemms_.template wait_dq<1 + Config::computes_dv>();
      gemms_.add_dq(params_.dq_accum, published_slot_, !is_first);
      published_slot_ = uniform(gemms_.header().slot);
    }
  }

  // P = exp(S * scale - LSE), and dS = P * (dP - delta). Returns whether the block closes the tile.
  bool softmax_backward() {
    const bool is_masked = uniform(gemms_.header().is_masked) != 0;
    const bool closes_tile = uniform(gemms_.header().closes_tile) != 0;
    int is_coarse = row_stats_.is_coarse;
    if constexpr (Config::kv_resident) is_coarse = uniform(gemms_.row_stats().is_coarse);
    gemms_.wait_s_and_dp();

    auto& s = gemms_.s;
    apply_softcap<Config>(params_, params_.scale, s);
    const BackwardScores<Config> scores = this_block();
    if constexpr (Config::stages_bias) {
      shared_.bias[warp_].add_to(s, params_.scale);
      if (!closes_tile) fetch_bias(gemms_.next_header());
    }
    if constexpr (Config::has_additive_function) scores.apply_additive_function(s);
    if (is_masked) {
      scores.apply_mask(s);
      mask_scores(s);
    }
    with_coarseness<Config>(is_coarse, [&]<bool IsCoarse> { compute_p_and_ds<IsCoarse>(scores); });
    // Otherwise this work sinks into the next ping-pong turn.
    if constexpr (Config::computes_dv) fence_operand(gemms_.p);
    if constexpr (Config::computes_dqk) fence_operand(gemms_.ds);
    return closes_tile;
  }

  template <bool IsCoarse>
  void compute_p_and_ds(const BackwardScores<Config>& scores) {
    const float scale = softmax_scale<Config>(params_, params_.scale);
#pragma unroll
    for (int first = 0; first < count; first += 4) {
      Pair lse{row_stats_.lse[0], row_stats_.lse[1]};
      Pair delta{row_stats_.delta[0], row_stats_.delta[1]};
      if constexpr (Config::kv_resident) {
        const int column = fragment_column(lane_index(), first);
        lse = reinterpret_cast<const Pair&>(gemms_.row_stats().lse[column]);
        delta = reinterpret_cast<const Pair&>(gemms_.row_stats().delta[column]);
      }
      float p[4];
      float ds[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int query = Config::kv_resident ? i % 2 : i / 2;
        const float score = gemms_.s[first + i];
        const auto [exact, slope] = scores.template probability<IsCoarse, Config::has_additive_function>(
            first + i, score, scale, lse.of[query]);
        p[i] = scores.after_dropout(first + i, exact);
        ds[i] =
            Config::computes_dqk
                ? exact * slope * (scores.after_dropout(first + i, gemms_.dp[first + i]) - delta.of[query])
                : 0;
        scores.store_dbias(queue_.work(), first + i, ds[i]);
        ds[i] *= scores.cap_slope(score);
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        gemms_.p[(first + i) / 2] = pack<Element>(p[i], p[i + 1]);
        gemms_.ds[(first + i) / 2] = pack<Element>(ds[i], ds[i + 1]);
      }
    }
  }

  BackwardScores<Config> this_block() const {
    if constexpr (!BackwardScores<Config>::has_places) return BackwardScores<Config>(params_);
    const BackwardWork& work = queue_.work();
    return {params_, work, head_of(gemms_.header()), work.rows.first + 16 * warp_,
            gemms_.header().first_column};
  }

  int head_of(const BlockHeader& header) const {
    const BackwardWork& work = queue_.work();
    const unsigned slots = header.slot - work.first_slot;
    return work.head + (Config::kv_resident ? slots / params_.head_slots : 0);
  }

  void fetch_bias(const BlockHeader& header) {
    const int row = queue_.work().rows.first + 16 * warp_, column = header.first_column;
    const ScoreAt first{{queue_.work().sequence, head_of(header)},
                        Config::kv_resident ? column : row,
                        Config::kv_resident ? row : column};
    shared_.bias[warp_].fetch(params_, [&](int query) {
      ScoreAt at = first;
      at.row += query;
      return at;
    });
  }

  int resident_row(int lane, int row) const {
    return queue_.work().rows.first + 16 * warp_ + fragment_row(lane, 2 * row);
  }

  void mask_scores(float (&s)[count]) const {
    const BackwardWork& work = queue_.work();
    const int lane = fresh_lane_index();
    const int first_column = gemms_.header().first_column + fragment_column(lane, 0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Interval visible = work.mask.visible(resident_row(lane, row));
      const Interval columns{visible.first - first_column,
                             resident_row(lane, row) < work.rows.end ? visible.end - first_column : 0};
#pragma unroll
      for (int pair = 0; pair < count / 2; ++pair) {
        const int i = pair / 2 * 4 + 2 * row + pair % 2;
        if (!columns.contains(fragment_column(0, i))) s[i] = -infinity();
      }
    }
  }

  void store_gradients() const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto at = row_index<Config>(queue_.work(), resident_row(lane, row));
      const bool is_live = resident_row(lane, row) < queue_.work().rows.end;
      if constexpr (Config::computes_dqk) {
        store_row<Config::head_size>(dqk_row<Config>(params_, at), is_live, lane, gemms_.dqk, row,
                                     params_.scale);
      }
      if constexpr (Config::computes_dv)
        store_row<Config::value_size>(Config::dv(params_, at), is_live, lane, gemms_.dv, row, 1);
    }
  }

  // Of the two queries that four neighbouring accumulators belong to.
  struct alignas(8) Pair {
    float of[2];
  };

  const Params& params_;
  Shared& shared_;
  int warp_;
  WorkReader<Shared> queue_;
  PingPongBarrier<Config::warpgroups> pingpong_;
  BackwardGemms<Config> gemms_;
  ThreadRowStats<Config, 2> row_stats_;
  int published_slot_ = 0;  // of the block whose dS is in shared memory
};

}  // namespace kiln
