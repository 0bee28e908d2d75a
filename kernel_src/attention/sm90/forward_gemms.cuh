// The two products of attention for one warpgroup, and the registers that they work on.
#pragma once

#include "attention/sm90/forward_shared.cuh"

namespace kiln {

template <class Config>
class AttentionProducts {
 public:
  using Shared = AttentionShared<Config>;
  using Element = typename Config::Element;
  static constexpr int depth = wgmma_k<Element>;

  static constexpr int key_steps = Config::tile_n / 16;

  AttentionProducts(Shared& shared, int group) : shared_(shared), group_(group) {}

  void wait_for_queries() const { query_stage_.wait_until_full(shared_.query_ring); }
  void wait_for_keys() const { key_stage_.wait_until_full(shared_.key_ring); }

  // scores = Q K^T.
  void start_scores() {
    using Product = Wgmma<Element, Config::tile_n>;
    using Tile = typename Shared::QueryTile;
    const u64 q = shared_.queries[query_stage_.stage].descriptor() + group_ * Tile::step_to(64, 0);
    const u64 k = shared_.keys[key_stage_.stage].descriptor();
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < Config::head_size; column += depth) {
      Product::template multiply<false, false>(scores, q + Tile::step_to(0, column),
                                               k + Shared::KeyTile::step_to(0, column), column > 0);
    }
    wgmma_commit();
  }

  // `Pending` later products may still be running.
  template <int Pending>
  void finish_scores(bool closes_tile) {
    wgmma_wait<Pending>();
    fence_operand(scores);
    release(shared_.key_ring, key_stage_);
    if (closes_tile) release(shared_.query_ring, query_stage_);
  }

  // values = weights V, plus values if `accumulate`.
  void start_values(u32 (&weights)[4 * key_steps], bool accumulate) {
    const auto& tile = shared_.operand_values(value_stage_.stage);
    const u64 v = tile.descriptor();
    value_stage_.wait_until_full(shared_.operand_ring());
    fence_operand(values);
    fence_operand(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      Wgmma<typename Config::Weight, Config::value_columns>::template multiply<true>(
          values, weights + 4 * step, v + tile.step_to(16 * step, 0), accumulate || step > 0);
    }
    wgmma_commit();
  }

  void finish_values(u32 (&weights)[4 * key_steps]) {
    wgmma_wait<0>();
    fence_operand(values);
    fence_operand(weights);
    release(shared_.operand_ring(), value_stage_);
  }

  void rescale_values(const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < Config::value_columns / 2; ++i) values[i] *= factor[i / 2 % 2];
  }

  float scores[Config::tile_n / 2];
  float values[Config::value_columns / 2];

 private:
  Shared& shared_;
  int group_;

  PipelineState<Config::query_stages> query_stage_;
  PipelineState<Config::stages> key_stage_;
  PipelineState<Config::stages> value_stage_;
};

}  // namespace kiln
