// The products of attention's backward pass for one warpgroup, and the registers that they work on.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "ptx/tma.cuh"

namespace kiln {

// A launch that sums dV alone has no use for changes and slopes, and skips their products.
template <class Config>
class BackwardProducts {
 public:
  using Shared = BackwardShared<Config>;
  using Element = typename Config::Element;
  static constexpr int count = Config::tile_n / 2;

  BackwardProducts(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  void wait_for_rows() const { held_stage_.wait_until_full(shared_.held_ring); }
  void release_rows() { release(shared_.held_ring, held_stage_); }

  // Of the block whose scores were started last, once the one before it has been released.
  const BlockHeader& header() const { return shared_.headers[scoring_stage_.stage]; }
  const auto& statistics() const { return shared_.statistics[scoring_stage_.stage]; }

  // Q K^T, or its transpose. `Ahead`: the previous block has not been released yet.
  template <bool Ahead>
  void start_scores() {
    auto stage = scoring_stage_;
    if constexpr (Ahead) stage.advance();
    stage.wait_until_full(shared_.scoring_ring);
    start_pairs<Config::head_size>(scores, shared_.held_scoring[held_stage_.stage],
                                   shared_.scoring[stage.stage]);
  }

  // dO V^T, or its transpose.
  void start_changes() {
    if constexpr (Config::sums_scoring) {
      valued_stage_.wait_until_full(shared_.valued_ring);
      start_pairs<Config::value_size>(changes, shared_.held_valued[held_stage_.stage],
                                      shared_.valued[valued_stage_.stage]);
    }
  }

  void finish_scores_and_changes() {
    wgmma_wait<0>();
    fence_operand(scores);
    if constexpr (Config::sums_scoring) fence_operand(changes);
    if constexpr (!Config::sums_dv) release(shared_.valued_ring, valued_stage_);
  }

  void start_sums(bool accumulate) {
    if constexpr (!Config::sums_scoring) valued_stage_.wait_until_full(shared_.valued_ring);
    if constexpr (Config::sums_scoring)
      start_sum(scoring_sum, slopes, shared_.scoring[scoring_stage_.stage], accumulate);
    if constexpr (Config::sums_dv)
      start_sum(dv, probabilities, shared_.valued[valued_stage_.stage], accumulate);
  }

  // `Pending` later products may still be running.
  template <int Pending>
  void finish_sums() {
    if constexpr (Config::sums_scoring) {
      wgmma_wait<Pending + Config::sums_dv>();
      fence_operand(scoring_sum);
      fence_operand(slopes);
    }
    scoring_stage_.release_as_warp(shared_.scoring_ring);
    scoring_stage_.advance();
    if constexpr (Config::sums_dv) {
      wgmma_wait<Pending>();
      fence_operand(dv);
      fence_operand(probabilities);
      release(shared_.valued_ring, valued_stage_);
    }
  }

  // This warpgroup's share of dQ^T = K^T dS^T, from the slopes that both warpgroups published last.
  void start_dq() {
    using Keys = typename Shared::HeldScoring;
    using Slopes = typename Shared::SlopeTile;
    u64 keys = shared_.held_scoring[held_stage_.stage].descriptor() +
               (Shared::shares_columns ? group() * Keys::step_to(0, 64) : 0);
    const u64 tile = shared_.slopes[slope_buffer_].descriptor() +
                     (Shared::shares_columns ? 0 : group() * Slopes::step_to(Shared::share_queries, 0));
    fence_operand(keys);
    forget(dq_);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < Shared::rows; key += 16) {
      Wgmma<Element, Shared::share_queries>::template multiply<true, false>(
          dq_, keys + Keys::step_to(key, 0), tile + Slopes::step_to(0, key), key > 0);
    }
    wgmma_commit();
  }

  // The tensor cores see them after the fence in add_dq().
  void publish_slopes() {
    slope_buffer_ ^= 1;
    const int lane = lane_index();
    const u32 first =
        shared_.slopes[slope_buffer_].address(lane / 16 * 8 + lane % 8, 16 * warp_ + (lane & 8));
#pragma unroll
    for (int i = 0; i < count / 2; i += 4)
      stmatrix_transposed(first + i / 4 * 16 * 128, slopes[i], slopes[i + 1], slopes[i + 2], slopes[i + 3]);
  }

  template <int Pending>
  void finish_dq() {
    wgmma_wait<Pending>();
    fence_operand(dq_);
  }

  void add_dq(float* sums, int slot, bool is_wanted) {
    using Sums = typename Config::Sums;
    float* share = sums + static_cast<i64>(slot) * Config::tile_n * Config::sum_columns +
                   (Shared::shares_columns
                        ? warp_ * Sums::index(0, 16)
                        : warp_ % 4 * Sums::index(0, 16) + group() * Sums::index(Shared::share_queries, 0));
    const u32 buffer = shared_address(shared_.dq_shares[warp_]);
    tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Shared::share_queries / 2; i += 4)
      store_shared(buffer + lane_index() * 16 + i * 128, dq_[i], dq_[i + 1], dq_[i + 2], dq_[i + 3]);
    fence_proxy_async();
    __syncwarp();
    bulk_reduce_add_if(is_wanted, share, buffer, sizeof(shared_.dq_shares[0]));
    tma_store_commit();
  }

  float scores[count];
  float changes[count];  // the gradient of the probabilities
  // Rounded in pairs, which makes them a tensor core's left operand.
  u32 probabilities[count / 2];
  u32 slopes[count / 2];                        // the gradient of the scores
  float scoring_sum[Config::head_columns / 2];  // dQ or dK
  float dv[Config::value_columns / 2];

 private:
  int group() const { return warp_ / 4; }

  // Tells the compiler that accumulators are free from their last use until a product overwrites them.
  template <int Count>
  static void forget(float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = 0;
  }

  template <int Depth, class Held, class Streamed>
  void start_pairs(float (&pairs)[count], const Held& held, const Streamed& streamed) const {
    u64 a = held.descriptor() + group() * Held::step_to(64, 0);
    // Or else the descriptor of every step would be kept in registers for the whole tile.
    fence_operand(a);
    const u64 b = streamed.descriptor();
    forget(pairs);
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < Depth; column += 16) {
      Wgmma<Element, Config::tile_n>::template multiply<false, false>(
          pairs, a + Held::step_to(0, column), b + Streamed::step_to(0, column), column > 0);
    }
    wgmma_commit();
  }

  template <int Count, class Streamed>
  static void start_sum(float (&sum)[Count], u32 (&weights)[count / 2], const Streamed& streamed,
                        bool accumulate) {
    const u64 b = streamed.descriptor();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Config::tile_n / 16; ++step) {
      Wgmma<Element, 2 * Count>::template multiply<true>(
          sum, weights + 4 * step, b + Streamed::step_to(16 * step, 0), accumulate || step > 0);
    }
    wgmma_commit();
  }

  Shared& shared_;
  int warp_;
  float dq_[Shared::share_queries / 2];
  int slope_buffer_ = 0;
  PipelineState<Config::held_stages> held_stage_;
  PipelineState<Config::scoring_stages> scoring_stage_;
  PipelineState<Config::valued_stages> valued_stage_;
};

}  // namespace kiln
