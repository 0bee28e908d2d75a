// Attention's backward pass with mma.sync and cp.async, on any GPU from Ampere on.
//
// A block holds keys and streams queries past them. Its warps work in four pairs, each pair on its own keys:
//
//   the leader:    S^T = K Q^T,  P^T = exp(S^T - LSE),                      dV += P^T dO
//   the follower:  dP^T = V dO^T,  dS^T = P^T (dP^T - dO.O),  dK += dS^T Q,  dQ += dS K
//
// With one gradient in its registers, not two, a warp has room for twice the keys, and so reads shared memory
// half as often; that is what limits mma.sync. A pair also shares a quarter of the SM, where one's arithmetic
// runs under the other's products.
//
// dQ is added atomically. For a fixed order it has a launch of its own instead, in which a block holds
// queries and streams keys, and the follower's gradient is dQ.
#pragma once

#include "attention/scores.cuh"
#include "attention/sm80/backward_gemms.cuh"
#include "attention/sm80/backward_stream.cuh"
#include "attention/store_row.cuh"
#include "tile/named_barrier.cuh"

namespace kiln {

template <class Config>
class MmaBackward {
 public:
  using Params = typename Config::Params;
  using Shared = MmaBackwardShared<Config>;

  static void run(const Params& params) {
    Shared& shared = shared_storage<Shared, Config::shared_bytes>();
    pdl_wait();
    const BackwardWorkFinder<Config, holds_keys, Shared::rows, Shared::columns> finder(params);
    for (unsigned index = blockIdx.x;; index += gridDim.x) {
      compute_tile(params, shared, finder[index]);
      // Only a cap on SMs leaves fewer blocks than tiles.
      if (!Config::is_capped || index + gridDim.x >= finder.order().count()) break;
      __syncthreads();
    }
  }

 private:
  using Element = typename Config::Element;
  using Products = MmaBackwardProducts<Config>;
  using Step = BackwardStep;
  static constexpr bool holds_keys = Config::holds_keys;
  static constexpr int strips = Config::strips;
  static constexpr int squares = Products::squares;

  static void compute_tile(const Params& params, Shared& shared, const BackwardWork& work) {
    if (work.rows.empty()) return;
    if (threadIdx.x == 0) shared.work = work;
    __syncthreads();

    MmaBackward backward(params, shared);
    if (warp_index() < 4) {
      backward.lead();
    } else {
      backward.follow();
    }
  }

  MmaBackward(const Params& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work), stream_(params, shared) {}

  void lead() {
    float dv[strips][divide_up(Config::value_size, 32) * 16] = {};
    Step step = stream_.first_step();
    if (stream_.is_live(step)) {
      stream_.load_held();
      stream_.load_streamed(step);
    }
    const RowStatistics log2_sums = held_statistics(&Statistics<Config::tile_n>::log2_sum);
    cp_async_wait_all();
    barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
#pragma unroll 1
    while (stream_.is_live(step)) {
      const Step next = stream_.after(step);
      if (stream_.is_live(next)) stream_.load_streamed(next);
      const auto& streamed = shared_.streamed[step.stage];
      typename Products::Scores scores = {};
      Products::template add_scores<Config::head_size>(scores, shared_.held.scoring, first_row(),
                                                       streamed.scoring);
      typename Products::Rounded probabilities;
      take_probabilities(step, scores, log2_sums, probabilities);
      barrier_arrive(NamedBarrier::backward_p_written, Config::threads);
      if constexpr (holds_keys)
        Products::template add_gradient<Config::value_size>(dv, probabilities, streamed.valued);
      cp_async_wait_all();
      barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
      step = next;
    }
    pdl_launch_dependents();
    if constexpr (holds_keys && Config::has_dv)
      store<Config::value_size, Config::dv_vector>(Config::dv, params_.dv_column_stride, dv, 1);
  }

  void follow() {
    float gradient[strips][divide_up(Config::head_size, 32) * 16] = {};
    const RowStatistics deltas = held_statistics(&Statistics<Config::tile_n>::delta);
    barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
#pragma unroll 1
    for (Step step = stream_.first_step(); stream_.is_live(step); step = stream_.after(step)) {
      const auto& streamed = shared_.streamed[step.stage];
      typename Products::Scores differences;
      each_score([&](int strip, int i) {
        differences[strip][i] = statistic(shared_.statistics[step.stage].delta, deltas, strip, i) * -1;
      });
      Products::template add_scores<Config::value_size>(differences, shared_.held.valued, first_row(),
                                                        streamed.valued);
      // Past it, every follower has also read the previous dS.
      barrier_sync(NamedBarrier::backward_p_written, Config::threads);
      typename Products::Rounded slopes;
      take_slopes(differences, slopes);
      Products::template add_gradient<Config::head_size>(gradient, slopes, streamed.scoring);
      barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
      if constexpr (Config::adds_dq)
        Products::add_query_sums(
            shared_, pair(), params_.sums + stream_.slot_of(step) * (Config::tile_n * Config::sum_columns));
    }
    if constexpr (holds_keys && Config::has_dk)
      store<Config::head_size, Config::dk_vector>(Config::dk, params_.dk_column_stride, gradient,
                                                  params_.scale);
    if constexpr (!holds_keys)
      store<Config::head_size, Config::dq_vector>(Config::dq, params_.dq_column_stride, gradient,
                                                  params_.scale);
  }

  static int pair() { return threadIdx.x / 32 % 4; }
  static int first_row() { return 16 * strips * pair(); }

  static void each_score(auto visit) {
#pragma unroll
    for (int i = 0; i < strips * Config::tile_n / 2; ++i) visit(i % strips, i / strips);
  }

  static void each_square(auto visit) {
#pragma unroll
    for (int i = 0; i < strips * squares; ++i) visit(i % strips, i / strips);
  }

  // Also gives the index of the first of the two scores that a word of a square holds.
  static void each_pair(auto visit) {
    each_square([&](int strip, int square) {
#pragma unroll
      for (int word = 0; word < 4; ++word) visit(strip, square, word, 8 * square + 2 * word);
    });
  }

  // Of this thread's rows, where those are queries.
  struct RowStatistics {
    float of[strips][2];
  };

  RowStatistics held_statistics(auto member) const {
    RowStatistics rows{};
    if constexpr (!holds_keys) {
      const auto* slots =
          reinterpret_cast<const Statistics<Config::tile_n>*>(params_.statistics) + work_.first_slot;
#pragma unroll
      for (int i = 0; i < 2 * strips; ++i) {
        const unsigned query =
            min(work_.rows.first + first_row() + 8 * i + lane_index() / 4, work_.rows.end - 1);
        rows.of[i / 2][i % 2] = (slots[query / Config::tile_n].*member)[query % Config::tile_n];
      }
    }
    return rows;
  }

  // Of the query that accumulator i belongs to.
  static float statistic(const float* of_columns, const RowStatistics& rows, int strip, int i) {
    if constexpr (!holds_keys) return rows.of[strip][i / 2 % 2];
    const float2 both = reinterpret_cast<const float2*>(of_columns)[i / 4 * 4 + lane_index() % 4];
    return i % 2 == 0 ? both.x : both.y;
  }

  // Also passes them to the follower, times the slope of the softcap.
  void take_probabilities(Step step, typename Products::Scores& scores, const RowStatistics& log2_sums,
                          typename Products::Rounded& probabilities) const {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) cap_scores<Config>(params_, params_.scale, scores[strip]);
    const float scale = logit_scale<Config>(params_, params_.scale);
    if (!work_.clear_blocks.contains(step.block) || work_.rows.end - work_.rows.first < Shared::rows)
      mask(step.block, scores);
    // No load of shared memory can move past a store, so they all come first.
    typename Products::Rounded passed;
    each_pair([&](int strip, int square, int word, int i) {
      float p[2], sloped[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float score = scores[strip][i + half];
        const float log2_sum = statistic(shared_.statistics[step.stage].log2_sum, log2_sums, strip, i + half);
        p[half] = fast_exp2(fmaf(score, scale, -log2_sum));
        sloped[half] = Config::has_softcap ? p[half] * __saturatef(fmaf(-score, score, 1)) : p[half];
      }
      probabilities[strip][square][word] = pack<Element>(p[0], p[1]);
      passed[strip][square][word] = pack<Element>(sloped[0], sloped[1]);
    });
    each_square([&](int strip, int square) {
      store_shared(square_address(0, strip, square) + 16 * lane_index(), passed[strip][square]);
    });
  }

  // A row past the sequence's end has scores of 0, whose exponentials may overflow, so it sees nothing.
  void mask(int block, typename Products::Scores& scores) const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int eighth = 0; eighth < 2 * strips; ++eighth) {
      const int row = work_.rows.first + first_row() + 8 * eighth + lane / 4;
      const Interval visible = work_.mask.visible(row);
      const unsigned width = row < work_.rows.end ? max(visible.end - visible.first, 0) : 0;
      const unsigned first = block * Config::tile_n + fragment_column(lane, 0) - visible.first;
#pragma unroll
      for (int pair_index = 0; pair_index < Config::tile_n / 4; ++pair_index) {
        const int i = pair_index / 2 * 4 + eighth % 2 * 2 + pair_index % 2;
        if (first + fragment_column(0, i) >= width) scores[eighth / 2][i] = -infinity();
      }
    }
  }

  // dS, from dP - dO.O.
  void take_slopes(const typename Products::Scores& differences, typename Products::Rounded& slopes) const {
    each_square([&](int strip, int square) {
      load_shared(square_address(0, strip, square) + 16 * lane_index(), slopes[strip][square]);
    });
    each_pair([&](int strip, int square, int word, int i) {
      u32& both = slopes[strip][square][word];
      both = pack<Element>(widen(Element{static_cast<u16>(both)}) * differences[strip][i],
                           widen_high(both) * differences[strip][i + 1]);
      if constexpr (Config::adds_dq)
        store_shared(square_address(1, strip, square) + 128 * word + 4 * lane_index(), both);
    });
  }

  static float widen_high(u32 both) {
    if constexpr (is_same<Element, bf16>) return __uint_as_float(both & 0xffff0000);
    return widen(Element{static_cast<u16>(both >> 16)});
  }

  u32 square_address(int matrix, int strip, int square) const {
    return shared_address(&shared_.squares[matrix][strips * pair() + strip][square]);
  }

  template <int Size, int Vector, int Count>
  void store(auto row_address, i64 column_stride, const float (&gradient)[strips][Count], float scale) const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int eighth = 0; eighth < 2 * strips; ++eighth) {
      const int row = work_.rows.first + first_row() + 8 * eighth + lane / 4;
      const RowIndex at = row_index<Config>(work_, row);
      store_row<Size, Vector>(row_address(params_, at), row < work_.rows.end, lane, gradient[eighth / 2],
                              eighth % 2, scale, column_stride);
    }
  }

  const Params& params_;
  Shared& shared_;
  const BackwardWork& work_;
  BackwardStream<Config> stream_;
};

}  // namespace kiln
