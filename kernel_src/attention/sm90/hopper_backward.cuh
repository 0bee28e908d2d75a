// The products of attention's backward pass on Hopper.
//
// A block holds a tile of keys and streams the queries past it, which gives dK and dV; or it holds queries
// and streams the keys, which gives dQ. With Config::adds_dq, blocks that hold keys also add their parts of
// dQ to the workspace, which saves that second launch but leaves the order of the additions open.
//
// A math warpgroup owns 64 held rows. In its turn at the tensor cores it issues one block's sums and the next
// block's scores, and it differentiates the softmax while the next warpgroup has its turn. dQ needs the
// slopes of both warpgroups, so it runs one block late, and the turns alone guard the two buffers of slopes.
#pragma once

#include "attention/scores.cuh"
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
      prefetch_tensor_map(params.held_scoring);
      prefetch_tensor_map(params.held_valued);
      prefetch_tensor_map(params.scoring);
      prefetch_tensor_map(params.valued);
      shared.init();
    }
    __syncthreads();
    pdl_wait();

    const int warp = warp_index();
    if (warp >= Shared::math_warps) {
      setmaxnreg_dec<Config::helper_registers>();
      if (warp == Shared::math_warps) {
        find_backward_work<Config>(params, shared);
      } else if (warp == Shared::math_warps + 1) {
        stream_columns<Config, true>(params, shared);
      } else if (warp == Shared::math_warps + 2) {
        stream_columns<Config, false>(params, shared);
      }
    } else {
      setmaxnreg_inc<Config::math_registers>();
      HopperBackward(params, shared, warp).take_tiles();
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int count = Config::tile_n / 2;

  HopperBackward(const Params& params, Shared& shared, int warp)
      : params_(params), warp_(warp), queue_(shared), turns_(warp / 4), products_(shared, warp) {}

  void take_tiles() {
    turns_.begin();
    for (; !queue_.blocks().empty(); queue_.advance()) {
      if constexpr (!Config::holds_keys) load_row_statistics();
      sum_blocks();
      store_gradients();
      queue_.release(queue_.slot());
    }
    // Shared memory must outlive the copies that read it.
    if constexpr (Config::adds_dq) tma_store_wait<0>();
  }

  void sum_blocks() {
    products_.wait_for_rows();
    turns_.wait();
    products_.template start_scores<false>();
    products_.start_changes();
    turns_.pass();
    bool is_first = true;
    while (!differentiate()) {
      turns_.wait();
      start_sums(is_first);
      products_.template start_scores<true>();
      products_.template finish_sums<1>();
      products_.start_changes();
      turns_.pass();
      is_first = false;
    }
    if constexpr (!Config::adds_dq) products_.release_rows();
    turns_.wait();
    start_sums(is_first);
    turns_.pass();
    products_.template finish_sums<0>();

    if constexpr (Config::adds_dq) {
      turns_.wait();
      products_.start_dq();
      turns_.pass();
      products_.template finish_dq<0>();
      products_.release_rows();
      products_.add_dq(params_.sums, published_slot_, true);
    }
  }

  void start_sums(bool is_first) {
    // Before a tile's first block there are no slopes. A branch around the product would cost more than it.
    if constexpr (Config::adds_dq) {
      products_.start_dq();
      products_.publish_slopes();
    }
    products_.start_sums(!is_first);
    if constexpr (Config::adds_dq) {
      products_.template finish_dq<1 + Config::sums_dv>();
      products_.add_dq(params_.sums, published_slot_, !is_first);
      published_slot_ = uniform(products_.header().slot);
    }
  }

  // From a block's scores and changes to its probabilities and slopes. Returns whether it closes the tile.
  bool differentiate() {
    const bool is_masked = uniform(products_.header().is_masked) != 0;
    const bool closes_tile = uniform(products_.header().closes_tile) != 0;
    products_.finish_scores_and_changes();

    cap_scores<Config>(params_, params_.scale, products_.scores);
    const float scale = logit_scale<Config>(params_, params_.scale);
    if (is_masked) mask_scores();

#pragma unroll
    for (int first = 0; first < count; first += 4) {
      Pair log2_sums = row_log2_sums_;
      Pair deltas = row_deltas_;
      if constexpr (Config::holds_keys) {
        const int column = fragment_column(lane_index(), first);
        log2_sums = reinterpret_cast<const Pair&>(products_.statistics().log2_sum[column]);
        deltas = reinterpret_cast<const Pair&>(products_.statistics().delta[column]);
      }
      float probabilities[4];
      float slopes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int query = Config::holds_keys ? i % 2 : i / 2;
        const float score = products_.scores[first + i];
        probabilities[i] = fast_exp2(fmaf(score, scale, -log2_sums.of[query]));
        slopes[i] =
            Config::sums_scoring ? probabilities[i] * (products_.changes[first + i] - deltas.of[query]) : 0;
        // The derivative of tanh, and 0 for a masked score.
        if constexpr (Config::has_softcap) slopes[i] *= __saturatef(fmaf(-score, score, 1));
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        products_.probabilities[(first + i) / 2] = pack<Element>(probabilities[i], probabilities[i + 1]);
        products_.slopes[(first + i) / 2] = pack<Element>(slopes[i], slopes[i + 1]);
      }
    }
    // Or else this work would sink into the next turn.
    if constexpr (Config::sums_dv) fence_operand(products_.probabilities);
    if constexpr (Config::sums_scoring) fence_operand(products_.slopes);
    return closes_tile;
  }

  int held_row(int lane, int row) const {
    return queue_.work().rows.first + 16 * warp_ + fragment_row(lane, 2 * row);
  }

  void mask_scores() {
    const BackwardWork& work = queue_.work();
    const int lane = fresh_lane_index();
    const int first_column = products_.header().first_column + fragment_column(lane, 0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Interval visible = work.mask.visible(held_row(lane, row));
      const Interval columns{visible.first - first_column,
                             held_row(lane, row) < work.rows.end ? visible.end - first_column : 0};
#pragma unroll
      for (int pair = 0; pair < count / 2; ++pair) {
        const int i = pair / 2 * 4 + 2 * row + pair % 2;
        if (!columns.contains(fragment_column(0, i))) products_.scores[i] = -infinity();
      }
    }
  }

  void load_row_statistics() {
    const auto* slots = reinterpret_cast<const Statistics<Config::slot_queries>*>(params_.statistics);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned query = min(held_row(fresh_lane_index(), row), queue_.work().rows.end - 1);
      const auto& slot = slots[queue_.work().first_slot + query / Config::slot_queries];
      row_log2_sums_.of[row] = slot.log2_sum[query % Config::slot_queries];
      row_deltas_.of[row] = slot.delta[query % Config::slot_queries];
    }
  }

  void store_gradients() const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto at = row_index<Config>(queue_.work(), held_row(lane, row));
      const bool is_live = held_row(lane, row) < queue_.work().rows.end;
      if constexpr (Config::sums_scoring) {
        store_row<Config::head_size>(scoring_gradient<Config>(params_, at), is_live, lane,
                                     products_.scoring_sum, row, params_.scale);
      }
      if constexpr (Config::sums_dv)
        store_row<Config::value_size>(Config::dv(params_, at), is_live, lane, products_.dv, row, 1);
    }
  }

  // Of the two queries that four neighbouring accumulators belong to.
  struct alignas(8) Pair {
    float of[2];
  };

  const Params& params_;
  int warp_;
  WorkReader<Shared> queue_;
  PingPongBarrier<Config::groups> turns_;
  BackwardProducts<Config> products_;
  Pair row_log2_sums_{};
  Pair row_deltas_{};
  int published_slot_ = 0;  // of the block whose slopes are in shared memory
};

}  // namespace kiln
