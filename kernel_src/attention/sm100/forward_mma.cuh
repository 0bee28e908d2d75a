// The MMA warp of SM100's attention, which issues both GEMMs, and what it shares with the softmax warpgroups.
//
// The warpgroups take turns with one S, which each moves to registers at once. That leaves each a P of its
// own, so no MMA overwrites what an earlier one may still read.
#pragma once

#include "attention/sm90/forward_shared.cuh"
#include "ptx/tcgen05.cuh"

namespace kiln {

template <class Config>
struct TensorHandover {
  static constexpr int groups = Config::warpgroups;

  void init() {
    s_empty.init(4);
    for (int group = 0; group < groups; ++group) {
      s_full[group].init(1);
      p_full[group].init(4);
      pv_done[group].init(1);
    }
  }

  // In tensor memory.
  u32 s() const { return first_column; }
  u32 p(int group) const { return s() + Config::tile_n + group * Config::tile_n / 2; }
  u32 o(int group) const { return p(groups) + group * Config::value_columns; }

  Mbarrier s_empty;
  Mbarrier s_full[groups];
  Mbarrier p_full[groups];  // and O has been rescaled, or stored
  Mbarrier pv_done[groups];
  u32 first_column;
};

template <class Config>
class AttentionMmaWarp {
 public:
  using Shared = AttentionShared<Config>;

  AttentionMmaWarp(Shared& shared, TensorHandover<Config>& handover) : shared_(shared), handover_(handover) {}

  // A warpgroup's next S is issued before its last P V, so that it is ready when the softmax ends.
  void run() {
    WorkReader<Shared> queue(shared_);
    for (Interval blocks = queue.blocks(); !blocks.empty(); blocks = queue.blocks()) {
      queue.release(queue.slot());
      queue.advance();
      q_.wait_until_full(shared_.q_pipeline);
#pragma unroll 1
      for (int block = blocks.first; block <= blocks.end; ++block) {
#pragma unroll
        for (int group = 0; group < groups; ++group) {
          if (block < blocks.end) issue_qk(group, block + 1 == blocks.end);
          if (block > blocks.first) issue_pv(group, block > blocks.first + 1);
        }
      }
      q_.advance();
    }
    // The block must outlive the arrivals of its commits.
    q_.drain(shared_.q_pipeline);
    k_.drain(shared_.k_pipeline);
    v_.drain(shared_.v_pipeline);
  }

 private:
  using Element = typename Config::Element;
  static constexpr int groups = Config::warpgroups;
  static constexpr int instruction_k = wgmma_k<Element>;

  void issue_qk(int group, bool closes_tile) {
    const auto& q = shared_.q[q_.stage];
    const auto& k = shared_.k[k_.stage];
    const bool is_last = group == groups - 1;
    if (group == 0) k_.wait_until_full(shared_.k_pipeline);
    handover_.s_empty.wait(s_phase_ ^= 1);
    tensor_fence_after_sync();
    if (elect_one()) {
#pragma unroll
      for (int column = 0; column < Config::head_size; column += instruction_k) {
        TensorMma<1, Config::tile_n, Element, Element, false, false>::multiply(
            handover_.s(),
            moved_descriptor(tensor_descriptor(q.descriptor()), q.step_to(128 * group, column)),
            moved_descriptor(tensor_descriptor(k.descriptor()), k.step_to(0, column)), column > 0);
      }
      tensor_commit<1>(handover_.s_full[group]);
      if (is_last) tensor_commit<1>(shared_.k_pipeline.empty[k_.stage]);
      if (is_last && closes_tile) tensor_commit<1>(shared_.q_pipeline.empty[q_.stage]);
    }
    if (is_last) k_.advance();
  }

  void issue_pv(int group, bool accumulate) {
    const auto& v = shared_.v[v_.stage];
    const bool is_last = group == groups - 1;
    if (group == 0) v_.wait_until_full(shared_.v_pipeline);
    handover_.p_full[group].wait(p_phase_);
    tensor_fence_after_sync();
    if (elect_one()) {
#pragma unroll
      for (int key = 0; key < Config::tile_n; key += instruction_k) {
        TensorMma<1, Config::value_columns, Element, Element, false, true>::multiply_from_tensor(
            handover_.o(group), handover_.p(group) + key / 2,
            moved_descriptor(tensor_descriptor(v.descriptor()), v.step_to(key, 0)), accumulate || key > 0);
      }
      tensor_commit<1>(handover_.pv_done[group]);
      if (is_last) tensor_commit<1>(shared_.v_pipeline.empty[v_.stage]);
    }
    if (is_last) {
      v_.advance();
      p_phase_ ^= 1;
    }
  }

  Shared& shared_;
  TensorHandover<Config>& handover_;
  PipelineState<Config::q_stages> q_;
  PipelineState<Config::stages> k_, v_;
  int s_phase_ = 0, p_phase_ = 0;
};

}  // namespace kiln
