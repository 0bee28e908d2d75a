// Attention backward with mma.sync and cp.async, on any GPU from Ampere on.
//
// A block keeps K and V resident and streams Q and dO past them. Its warps work in four pairs, each pair on
// its own keys:
//
//   the dV warp:  S^T = K Q^T,    P^T = exp(S^T - LSE),       dV += P^T dO
//   the dK warp:  dP^T = V dO^T,  dS^T = P^T (dP^T - delta),  dK += dS^T Q,  dQ += dS K
//
// With one gradient in its registers, not two, a warp has room for twice the keys, and so reads shared memory
// half as often; that is what limits mma.sync. A pair also shares a quarter of the SM, where one's arithmetic
// runs under the other's GEMMs.
//
// Config has the members that backward_work.cuh and scores.cuh list, and:
//   using Element = bf16;  int m_tiles = 2, tile_n = 64;  bool is_capped, has_dk, has_dv;
//   auto* q(params, RowIndex);  int q_vector = 8;  // and likewise k, v, d_o, dq, dk and dv
//   bool adds_dq, vector_atomics;  int dq_query_splits = 1;
//   bool kv_resident;  // if not, Q and dO are, and the dK warp computes dQ in a fixed order
//   bool writes_dbias;  // in place of dQ
#pragma once

#include "attention/backward_scores.cuh"
#include "attention/sm80/backward_gemms.cuh"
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
    const BackwardTileScheduler<Config, kv_resident, Shared::rows, Shared::columns> scheduler(params);
    for (unsigned index = blockIdx.x;; index += gridDim.x) {
      compute_tile(params, shared, scheduler[index]);
      // Only a cap on SMs leaves fewer blocks than tiles.
      if (!Config::is_capped || index + gridDim.x >= scheduler.order().count()) break;
      __syncthreads();
    }
  }

 private:
  using Element = typename Config::Element;
  using Gemms = MmaBackwardGemms<Config>;
  using Step = BackwardStep;
  static constexpr bool kv_resident = Config::kv_resident;
  static constexpr int m_tiles = Config::m_tiles;
  static constexpr int fragments = Gemms::fragments;

  static void compute_tile(const Params& params, Shared& shared, const BackwardWork& work) {
    if (work.rows.empty()) return;
    if (threadIdx.x == 0) shared.work = work;
    __syncthreads();

    MmaBackward backward(params, shared);
    if (warp_index() < 4) {
      backward.run_dv_warp();
    } else {
      backward.run_dqk_warp();
    }
  }

  MmaBackward(const Params& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work), loader_(params, shared) {}

  void run_dv_warp() {
    float dv[m_tiles][divide_up(Config::value_size, 32) * 16] = {};
    Step step = loader_.first_step();
    if (loader_.is_live(step)) {
      loader_.load_resident();
      loader_.load_streamed(step);
    }
    const auto resident = resident_row_stats();
    cp_async_wait_all();
    barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
#pragma unroll 1
    while (loader_.is_live(step)) {
      const Step next = loader_.after(step);
      if (loader_.is_live(next)) loader_.load_streamed(next);
      const auto& streamed = shared_.streamed[step.stage];
      typename Gemms::Scores s = {};
      Gemms::template add_scores<Config::head_size>(s, shared_.resident.qk, first_row(), streamed.qk);
      typename Gemms::Operand p;
      compute_p(step, s, resident, p);
      barrier_arrive(NamedBarrier::backward_p_written, Config::threads);
      if constexpr (kv_resident) Gemms::template add_gradient<Config::value_size>(dv, p, streamed.vdo);
      cp_async_wait_all();
      barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
      step = next;
    }
    pdl_launch_dependents();
    if constexpr (kv_resident && Config::has_dv)
      store<Config::value_size, Config::dv_vector>(Config::dv, params_.dv_column_stride, dv, 1);
  }

  void run_dqk_warp() {
    float gradient[m_tiles][divide_up(Config::head_size, 32) * 16] = {};
    const auto resident = resident_row_stats();
    barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
#pragma unroll 1
    for (Step step = loader_.first_step(); loader_.is_live(step); step = loader_.after(step)) {
      const auto& streamed = shared_.streamed[step.stage];
      typename Gemms::Scores dp_minus_delta;
      each_score([&](int m_tile, int i) {
        dp_minus_delta[m_tile][i] =
            Config::has_dropout
                ? 0
                : row_stat(shared_.row_stats[step.stage].delta, resident.delta, m_tile, i) * -1;
      });
      Gemms::template add_scores<Config::value_size>(dp_minus_delta, shared_.resident.vdo, first_row(),
                                                     streamed.vdo);
      if constexpr (Config::has_dropout) {
        each_m_tile(step, [&](int m_tile, const BackwardScores<Config>& scores) {
#pragma unroll
          for (int i = 0; i < Config::tile_n / 2; ++i) {
            dp_minus_delta[m_tile][i] =
                scores.after_dropout(i, dp_minus_delta[m_tile][i]) -
                row_stat(shared_.row_stats[step.stage].delta, resident.delta, m_tile, i);
          }
        });
      }
      // Past it, every dK warp has also read the previous dS.
      barrier_sync(NamedBarrier::backward_p_written, Config::threads);
      typename Gemms::Operand ds;
      compute_ds(dp_minus_delta, ds);
      if constexpr (Config::writes_dbias) {
        store_dbias(step, ds);
      } else {
        Gemms::template add_gradient<Config::head_size>(gradient, ds, streamed.qk);
      }
      barrier_sync(NamedBarrier::backward_block_boundary, Config::threads);
      if constexpr (Config::adds_dq)
        Gemms::add_dq(shared_, pair(),
                      params_.dq_accum + loader_.slot_of(step) * (Config::tile_n * Config::dq_columns));
    }
    if constexpr (kv_resident && Config::has_dk)
      store<Config::head_size, Config::dk_vector>(Config::dk, params_.dk_column_stride, gradient,
                                                  params_.scale);
    if constexpr (!kv_resident && !Config::writes_dbias)
      store<Config::head_size, Config::dq_vector>(Config::dq, params_.dq_column_stride, gradient,
                                                  params_.scale);
  }

  static int pair() { return threadIdx.x / 32 % 4; }
  static int first_row() { return 16 * m_tiles * pair(); }

  BackwardScores<Config> scores_of(Step step, int m_tile) const {
    if constexpr (!BackwardScores<Config>::has_places) return BackwardScores<Config>(params_);
    return {params_, work_, work_.head + step.head, work_.rows.first + first_row() + 16 * m_tile,
            step.block * Config::tile_n};
  }

  void each_m_tile(Step step, auto visit) const {
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile) visit(m_tile, scores_of(step, m_tile));
  }

  static void each_score(auto visit) {
#pragma unroll
    for (int i = 0; i < m_tiles * Config::tile_n / 2; ++i) visit(i % m_tiles, i / m_tiles);
  }

  static void each_fragment(auto visit) {
#pragma unroll
    for (int i = 0; i < m_tiles * fragments; ++i) visit(i % m_tiles, i / m_tiles);
  }

  // Also gives the index of the first of the two scores that a word of a fragment holds.
  static void each_pair(auto visit) {
    each_fragment([&](int m_tile, int fragment) {
#pragma unroll
      for (int word = 0; word < 4; ++word) visit(m_tile, fragment, word, 8 * fragment + 2 * word);
    });
  }

  using ResidentStats = ThreadRowStats<Config, 2 * m_tiles>;
  ResidentStats resident_row_stats() const {
    return {params_, work_, work_.rows.first + first_row() + lane_index() / 4};
  }

  // Of the query that accumulator i belongs to.
  static float row_stat(const float* of_columns, const float* of_rows, int m_tile, int i) {
    if constexpr (!kv_resident) return of_rows[2 * m_tile + i / 2 % 2];
    const float2 both = reinterpret_cast<const float2*>(of_columns)[i / 4 * 4 + lane_index() % 4];
    return i % 2 == 0 ? both.x : both.y;
  }

  // Also passes P to the dK warp, times the derivative of its logit.
  void compute_p(Step step, typename Gemms::Scores& s, const ResidentStats& resident,
                 typename Gemms::Operand& p) const {
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile) apply_softcap<Config>(params_, params_.scale, s[m_tile]);
    const float scale = softmax_scale<Config>(params_, params_.scale);
    if (!work_.unmasked_blocks.contains(step.block) || work_.rows.end - work_.rows.first < Shared::rows) {
      each_m_tile(step,
                  [&](int m_tile, const BackwardScores<Config>& scores) { scores.apply_mask(s[m_tile]); });
      mask(step.block, s);
    }
    const BackwardScores<Config> scores[] = {scores_of(step, 0), scores_of(step, m_tiles - 1)};
    // No load of shared memory can move past a store, so they all come first.
    typename Gemms::Operand passed;
    const int is_coarse = kv_resident ? uniform(shared_.row_stats[step.stage].is_coarse) : resident.is_coarse;
    with_coarseness<Config>(is_coarse, [&]<bool IsCoarse> {
      each_pair([&](int m_tile, int fragment, int word, int i) {
        float kept[2], sloped[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float score = s[m_tile][i + half];
          const float row_lse = row_stat(shared_.row_stats[step.stage].lse, resident.lse, m_tile, i + half);
          const auto [exact, slope] =
              scores[m_tile].template probability<IsCoarse>(i + half, score, scale, row_lse);
          kept[half] = scores[m_tile].after_dropout(i + half, exact);
          // The bias comes after the softcap.
          sloped[half] = exact * slope * (Config::writes_dbias ? 1 : scores[m_tile].cap_slope(score));
        }
        p[m_tile][fragment][word] = pack<Element>(kept[0], kept[1]);
        passed[m_tile][fragment][word] = pack<Element>(sloped[0], sloped[1]);
      });
    });
    each_fragment([&](int m_tile, int fragment) {
      store_shared(fragment_address(0, m_tile, fragment) + 16 * lane_index(), passed[m_tile][fragment]);
    });
  }

  // A row past the sequence's end has scores of 0, whose exponentials may overflow, so it sees nothing.
  void mask(int block, typename Gemms::Scores& s) const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int eighth = 0; eighth < 2 * m_tiles; ++eighth) {
      const int row = work_.rows.first + first_row() + 8 * eighth + lane / 4;
      const Interval visible = work_.mask.visible(row);
      const unsigned width = row < work_.rows.end ? max(visible.end - visible.first, 0) : 0;
      const unsigned first = block * Config::tile_n + fragment_column(lane, 0) - visible.first;
#pragma unroll
      for (int pair_index = 0; pair_index < Config::tile_n / 4; ++pair_index) {
        const int i = pair_index / 2 * 4 + eighth % 2 * 2 + pair_index % 2;
        if (first + fragment_column(0, i) >= width) s[eighth / 2][i] = -infinity();
      }
    }
  }

  // dS = P * (dP - delta).
  void compute_ds(const typename Gemms::Scores& dp_minus_delta, typename Gemms::Operand& ds) const {
    each_fragment([&](int m_tile, int fragment) {
      load_shared(fragment_address(0, m_tile, fragment) + 16 * lane_index(), ds[m_tile][fragment]);
    });
    each_pair([&](int m_tile, int fragment, int word, int i) {
      u32& both = ds[m_tile][fragment][word];
      both = pack<Element>(widen(Element{static_cast<u16>(both)}) * dp_minus_delta[m_tile][i],
                           widen_high(both) * dp_minus_delta[m_tile][i + 1]);
      if constexpr (Config::adds_dq)
        store_shared(fragment_address(1, m_tile, fragment) + 128 * word + 4 * lane_index(), both);
    });
  }

  void store_dbias(Step step, const typename Gemms::Operand& ds) const {
    each_m_tile(step, [&](int m_tile, const BackwardScores<Config>& scores) {
#pragma unroll
      for (int i = 0; i < Config::tile_n / 2; ++i) {
        const u32 both = ds[m_tile][i / 8][i / 2 % 4];
        scores.store_dbias(work_, i, i % 2 == 0 ? widen(Element{static_cast<u16>(both)}) : widen_high(both));
      }
    });
  }

  static float widen_high(u32 both) {
    if constexpr (is_same<Element, bf16>) return __uint_as_float(both & 0xffff0000);
    return widen(Element{static_cast<u16>(both >> 16)});
  }

  u32 fragment_address(int matrix, int m_tile, int fragment) const {
    return shared_address(&shared_.fragments[matrix][m_tiles * pair() + m_tile][fragment]);
  }

  template <int Size, int Vector, int Count>
  void store(auto row_address, i64 column_stride, const float (&gradient)[m_tiles][Count],
             float scale) const {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int eighth = 0; eighth < 2 * m_tiles; ++eighth) {
      const int row = work_.rows.first + first_row() + 8 * eighth + lane / 4;
      const RowIndex at = row_index<Config>(work_, row);
      store_row<Size, Vector>(row_address(params_, at), row < work_.rows.end, lane, gradient[eighth / 2],
                              eighth % 2, scale, column_stride);
    }
  }

  const Params& params_;
  Shared& shared_;
  const BackwardWork& work_;
  BackwardLoader<Config> loader_;
};

}  // namespace kiln
