// The main loop of the Hopper GEMMs: a consumer warpgroup multiplies the pipeline's stages with wgmma.
#pragma once

#include "gemm/sm90/piece_scales.cuh"
#include "gemm/sm90/producer.cuh"
#include "gemm/sm90/scale_producer.cuh"
#include "tile/named_barrier.cuh"

namespace kiln {

template <int Slabs, int Count>
void clear(float (&sum)[Slabs][Count]) {
#pragma unroll
  for (int i = 0; i < Slabs * Count; ++i) sum[i % Slabs][i / Slabs] = 0;
}

// The warpgroup owns Config::consumer_rows rows of a tile, in slabs of wgmma's 64.
template <class Config>
class Mainloop {
 public:
  static constexpr int slabs = Config::consumer_rows / 64;
  using Accumulators = float[slabs][Config::tile_n / 2];
  using Place = ClusterPlace<Config>;
  using StagePipeline = GemmPipeline<Config>;
  using ScaleLoader = ScaleProducer<Config>;

  Mainloop(Stage<Config>* stages, GemmPipeline<Config>& pipeline, int first_row)
      : stages_(stages),
        pipeline_(pipeline),
        first_row_(first_row),
        a_(moved_descriptor(stages->a.tile.descriptor(), first_row / 64 * stages->a.step_to(64, 0))),
        b_(stages->b.tile.descriptor()) {}

  // Issues the wgmma of `steps` stages, at least one. Only the first `last_k` of the last stage's K count.
  // finish() waits for them. `callback` runs once in each step, while the tensor cores are busy. Only
  // the first `Width` columns are computed.
  template <int Width = Config::wgmma_n, class Callback>
  void multiply(Accumulators& sum, int steps, int last_k, Callback callback) {
    // With a path that skips the loop, ptxas would serialise wgmma.
    __builtin_assume(steps > 0);
    if constexpr (Config::promotes) {
      multiply_and_promote(sum, steps, callback);
    } else {
      unreleased_ = none;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        state_.wait_until_full(pipeline_);
        if constexpr (Config::group_form == GroupForm::packed_k) {
          if (step == steps - 1 && last_k < Config::tile_k) clear_from(last_k);
        }
        multiply_stage<Width>(sum, step > 0);
        // The previous wgmma group has finished reading its stage once only this one is pending.
        wgmma_wait<1>();
        if (releases_early ? unreleased_ != none : step > 0) release(unreleased_);
        unreleased_ = state_.stage;
        callback(step);
        if (releases_early && step + 1 < steps && !state_.next().is_full(pipeline_)) {
          wgmma_wait<0>();
          release(unreleased_);
          unreleased_ = none;
        }
        state_.advance();
      }
    }
  }

  void finish(Accumulators& sum) {
    if constexpr (!Config::promotes) {
      wgmma_wait<0>();
      fence_operand(sum);
      release(unreleased_);
    }
  }

  // Releases the stages of a tile whose rows are not wanted.
  void discard(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      state_.wait_until_full(pipeline_);
      release(state_.stage);
      state_.advance();
    }
  }

  // Passes over stages that another warpgroup takes.
  void skip(int steps) { state_.skip(steps); }

 private:
  using A = typename Config::A;
  using B = typename Config::B;
  using Scales = PieceScales<Config>;
  using Partial = float[Config::wgmma_n / 2];
  static constexpr int instruction_k = wgmma_k<typename A::Element>;

  // An FP8 stage is promoted to f32 in pieces: one slab by wgmma_n columns by 128 of K. A wide tile waits for
  // the next stage under its first wgmma, which gained 2 to 4% on an H100.
  static constexpr int parts = Config::tile_n / Config::wgmma_n;
  static constexpr int pieces = Config::tile_k / promotion_k * slabs * parts;
  static constexpr bool looks_ahead =
      Config::partial_sums == 1 && slabs * Config::tile_n > 128 && Config::stages > 3;

  // A warpgroup that would wait for the next stage anyway releases this one first. On an H100 that gained
  // up to 2% where one warpgroup streams weights past 128 rows, and lost as much with two, or with 16 rows.
  static constexpr bool releases_early = Config::consumers == 1 && Config::tile_n > 64;
  static constexpr int none = -1;

  template <int Width = Config::wgmma_n>
  void issue(float* sum, int slab, int column, int k, bool accumulate) const {
    const u32 offset = state_.stage * (sizeof(Stage<Config>) / 16);
    Wgmma<typename A::Element, Width, typename B::Element>::template multiply<A::transposed, B::transposed>(
        *reinterpret_cast<float(*)[Width / 2]>(sum),
        moved_descriptor(a_, offset + stages_->a.step_to(64 * slab, k)),
        moved_descriptor(b_, offset + stages_->b.step_to(column, k)), accumulate);
  }

  template <int Width>
  void multiply_stage(Accumulators& sum, bool accumulate) const {
    fence_operand(sum);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Config::tile_k; k += instruction_k) {
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) issue<Width>(sum[slab], slab, 0, k, accumulate || k > 0);
    }
    wgmma_commit();
  }

  using Partials = Partial[greater(Config::partial_sums, 1)];

  // Where it looks ahead, a stage's first piece starts in the step before, so that the loop's branch too runs
  // under a wgmma.
  template <class Callback>
  void multiply_and_promote(Accumulators& sum, int steps, Callback callback) {
    Partials partial;
    clear(sum);
    if constexpr (looks_ahead) {
      state_.wait_until_full(pipeline_);
      start_piece(0, partial[0]);
    }
#pragma unroll 1
    for (int step = 0; step < steps - looks_ahead; ++step) {
      if constexpr (!looks_ahead) state_.wait_until_full(pipeline_);
      promote_stage(sum, partial, looks_ahead, [&] { callback(step); });
      if constexpr (looks_ahead) start_piece(0, partial[0]);
    }
    if constexpr (looks_ahead) promote_stage(sum, partial, false, [] {});
  }

  // While one partial accumulator is promoted, the tensor cores work for the other warpgroup, or on a second.
  template <class Callback>
  void promote_stage(Accumulators& sum, Partials& partial, bool waits_for_next, Callback callback) {
    constexpr int lead = Config::partial_sums - 1;
    Scales scales[pieces];

    if (lead > 0) start_piece(0, partial[0]);
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const bool is_last = piece == pieces - 1;
      if (piece + lead < pieces && !(looks_ahead && piece == 0))
        start_piece(piece + lead, partial[(piece + lead) % Config::partial_sums]);
      if (piece == 0) {
        if (waits_for_next) state_.next().wait_until_full(pipeline_);
        read_scales(scales);
        callback();
      }
      is_last ? wgmma_wait<0>() : wgmma_wait<lead>();

      auto& done = partial[piece % Config::partial_sums];
      fence_operand(done);
      if (is_last && !Scales::reads_late) release(state_.stage);
      const auto [block, slab, column] = piece_at(piece);
#pragma unroll
      for (int i = 0; i < Config::wgmma_n / 2; ++i)
        sum[slab][column / 2 + i] = fmaf(done[i], scales[piece][i], sum[slab][column / 2 + i]);
      // Without the fence, the compiler would delay the promotion and keep more partial accumulators live.
      fence_operand(sum[slab]);
    }
    if (Scales::reads_late) release(state_.stage);
    state_.advance();
  }

  struct Piece {
    int block, slab, column;
  };
  static constexpr Piece piece_at(int index) {
    return {index / (slabs * parts), index / parts % slabs, index % parts * Config::wgmma_n};
  }

  void start_piece(int index, Partial& partial) const {
    const auto [block, slab, column] = piece_at(index);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < promotion_k; k += instruction_k)
      issue(partial, slab, column, block * promotion_k + k, k > 0);
    wgmma_commit();
  }

  // All at once, or the compiler would wait for a piece's scales between two of its wgmma.
  void read_scales(Scales* scales) const {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const auto [block, slab, column] = piece_at(i);
      scales[i] = Scales(pipeline_.scales_at(state_.stage, block), first_row_ + 64 * slab, column);
    }
#pragma unroll
    for (int i = 0; i < pieces; ++i) scales[i].fence_values();
  }

  // K past a group's end belongs to the next group, or holds anything. Each k is one row of every box. The
  // warpgroups that share the tile share this work.
  void clear_from(int k) const {
    constexpr int box_bytes = 128 * Config::tile_k;
    constexpr int threads = Config::tile_m / Config::consumer_rows * warpgroup_threads;
    const u32 stage = shared_address(stages_ + state_.stage);
#pragma unroll 1
    for (int byte = 128 * k + threadIdx.x % threads * 16; byte < box_bytes; byte += 16 * threads) {
#pragma unroll
      for (int box = 0; box < sizeof(Stage<Config>); box += box_bytes)
        store_shared(stage + box + byte, {0, 0, 0, 0});
    }
    fence_proxy_async();
    barrier_sync(NamedBarrier::k_tail_zeroed + threadIdx.x / threads, threads);
  }

  // Tells every producer that writes to this block's stages.
  void release(int stage) const {
    constexpr int reader_threads = GemmPipeline<Config>::reader_threads;
    if constexpr (reader_threads == 32) __syncwarp();
    const int thread = threadIdx.x % reader_threads;
    if constexpr (Place::tiles == 1) {
      pipeline_.empty[stage].arrive_if(thread == 0);
    } else {
      const bool shares =
          thread % Config::cluster_m == Place::row() || thread / Config::cluster_m == Place::column();
      if (thread < Place::tiles && (Config::cluster_m == 1 || Config::cluster_n == 1 || shares))
        pipeline_.empty[stage].arrive_remote(Place::part() * Place::tiles + thread);
    }
  }

  Stage<Config>* stages_;
  GemmPipeline<Config>& pipeline_;
  PipelineState<Config::stages> state_;
  int first_row_;
  u64 a_, b_;       // descriptors in the first stage
  int unreleased_;  // the stage that the last wgmma reads
};

}  // namespace kiln
