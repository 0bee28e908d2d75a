// The GEMMs of attention's backward pass for one consumer warpgroup, and their accumulators.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "ptx/tma.cuh"

namespace kiln {

// A launch that computes dV alone needs neither dP nor dS, and skips their GEMMs.
template <class Config>
class BackwardGemms {
 public:
  using Shared = BackwardShared<Config>;
  using Element = typename Config::Element;
  static constexpr int count = Config::tile_n / 2;

  BackwardGemms(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  void wait_for_resident() const { resident_state_.wait_until_full(shared_.resident_pipeline); }
  void release_resident() { release(shared_.resident_pipeline, resident_state_); }

  // Of the block whose S was issued last, once the one before it has been released.
  const BlockHeader& header() const { return shared_.headers[qk_state_.stage]; }
  const BlockHeader& next_header() const {
    qk_state_.next().wait_until_full(shared_.qk_pipeline);
    return shared_.headers[qk_state_.next().stage];
  }
  const auto& row_stats() const { return shared_.row_stats[qk_state_.stage]; }

  // S = Q K^T, or its transpose. `Ahead`: the previous block has not been released yet.
  template <bool Ahead>
  void issue_s() {
    auto state = qk_state_;
    if constexpr (Ahead) state.advance();
    state.wait_until_full(shared_.qk_pipeline);
    issue_scores_gemm<Config::head_size>(s, shared_.resident_qk[resident_state_.stage],
                                         shared_.streamed_qk[state.stage]);
  }

  // dP = dO V^T, or its transpose.
  void issue_dp() {
    if constexpr (Config::computes_dqk) {
      vdo_state_.wait_until_full(shared_.vdo_pipeline);
      issue_scores_gemm<Config::value_size>(dp, shared_.resident_vdo[resident_state_.stage],
                                            shared_.streamed_vdo[vdo_state_.stage]);
    }
  }

  void wait_s_and_dp() {
    wgmma_wait<0>();
    fence_operand(s);
    if constexpr (Config::computes_dqk) fence_operand(dp);
    if constexpr (!Config::computes_dv) release(shared_.vdo_pipeline, vdo_state_);
  }

  void issue_gradients(bool accumulate) {
    if constexpr (!Config::computes_dqk) vdo_state_.wait_until_full(shared_.vdo_pipeline);
    if constexpr (Config::computes_dqk)
      issue_gradient_gemm(dqk, ds, shared_.streamed_qk[qk_state_.stage], accumulate);
    if constexpr (Config::computes_dv)
      issue_gradient_gemm(dv, p, shared_.streamed_vdo[vdo_state_.stage], accumulate);
  }

  // `Pending` later GEMMs may still be running.
  template <int Pending>
  void wait_gradients() {
    if constexpr (Config::computes_dqk) {
      wgmma_wait<Pending + Config::computes_dv>();
      fence_operand(dqk);
      fence_operand(ds);
    }
    qk_state_.release_as_warp(shared_.qk_pipeline);
    qk_state_.advance();
    if constexpr (Config::computes_dv) {
      wgmma_wait<Pending>();
      fence_operand(dv);
      fence_operand(p);
      release(shared_.vdo_pipeline, vdo_state_);
    }
  }

  // This warpgroup's share of dQ^T = K^T dS^T, from the dS that both warpgroups published last.
  void issue_dq() {
    using Keys = typename Shared::ResidentQK;
    using DsTile = typename Shared::DsTile;
    u64 keys = shared_.resident_qk[resident_state_.stage].descriptor() +
               (Shared::splits_dq_columns ? warpgroup() * Keys::step_to(0, 64) : 0);
    const u64 tile = shared_.ds[ds_buffer_].descriptor() +
                     (Shared::splits_dq_columns ? 0 : warpgroup() * DsTile::step_to(Shared::dq_queries, 0));
    fence_operand(keys);
    forget(dq_);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < Shared::rows; key += 16) {
      Wgmma<Element, Shared::dq_queries>::template multiply<true, false>(
          dq_, keys + Keys::step_to(key, 0), tile + DsTile::step_to(0, key), key > 0);
    }
    wgmma_commit();
  }

  // The tensor cores see it after the fence in add_dq().
  void publish_ds() {
    ds_buffer_ ^= 1;
    const int lane = lane_index();
    const u32 first = shared_.ds[ds_buffer_].address(lane / 16 * 8 + lane % 8, 16 * warp_ + (lane & 8));
#pragma unroll
    for (int i = 0; i < count / 2; i += 4)
      stmatrix_transposed(first + i / 4 * 16 * 128, ds[i], ds[i + 1], ds[i + 2], ds[i + 3]);
  }

  template <int Pending>
  void wait_dq() {
    wgmma_wait<Pending>();
    fence_operand(dq_);
  }

  void add_dq(float* dq_accum, int slot, bool is_wanted) {
    using DqLayout = typename Config::DqLayout;
    float* destination =
        dq_accum + static_cast<i64>(slot) * Config::tile_n * Config::dq_columns +
        (Shared::splits_dq_columns
             ? warp_ * DqLayout::index(0, 16)
             : warp_ % 4 * DqLayout::index(0, 16) + warpgroup() * DqLayout::index(Shared::dq_queries, 0));
    const u32 buffer = shared_address(shared_.dq_staging[warp_]);
    tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Shared::dq_queries / 2; i += 4)
      store_shared(buffer + lane_index() * 16 + i * 128, dq_[i], dq_[i + 1], dq_[i + 2], dq_[i + 3]);
    fence_proxy_async();
    __syncwarp();
    bulk_reduce_add_if(is_wanted, destination, buffer, sizeof(shared_.dq_staging[0]));
    tma_store_commit();
  }

  float s[count] = {};
  float dp[count] = {};
  // Rounded in pairs, which is the layout of an MMA's A operand.
  u32 p[count / 2];
  u32 ds[count / 2];
  float dqk[Config::head_columns / 2] = {};  // dQ or dK
  float dv[Config::value_columns / 2] = {};

 private:
  int warpgroup() const { return warp_ / 4; }

  // Tells the compiler that accumulators are free from their last use until a GEMM overwrites them.
  template <int Count>
  static void forget(float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = 0;
  }

  template <int K, class Resident, class Streamed>
  void issue_scores_gemm(float (&accumulator)[count], const Resident& resident,
                         const Streamed& streamed) const {
    u64 a = resident.descriptor() + warpgroup() * Resident::step_to(64, 0);
    // Otherwise the descriptor of every step would be kept in registers for the whole tile.
    fence_operand(a);
    const u64 b = streamed.descriptor();
    forget(accumulator);
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < K; column += 16) {
      Wgmma<Element, Config::tile_n>::template multiply<false, false>(
          accumulator, a + Resident::step_to(0, column), b + Streamed::step_to(0, column), column > 0);
    }
    wgmma_commit();
  }

  template <int Count, class Streamed>
  static void issue_gradient_gemm(float (&gradient)[Count], u32 (&a)[count / 2], const Streamed& streamed,
                                  bool accumulate) {
    const u64 b = streamed.descriptor();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Config::tile_n / 16; ++step) {
      Wgmma<Element, 2 * Count>::template multiply<true>(
          gradient, a + 4 * step, b + Streamed::step_to(16 * step, 0), accumulate || step > 0);
    }
    wgmma_commit();
  }

  Shared& shared_;
  int warp_;
  float dq_[Shared::dq_queries / 2] = {};
  int ds_buffer_ = 0;
  PipelineState<Config::resident_stages> resident_state_;
  PipelineState<Config::qk_stages> qk_state_;
  PipelineState<Config::vdo_stages> vdo_state_;
};

}  // namespace kiln
