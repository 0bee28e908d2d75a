// The main loop of the Hopper products: a warpgroup empties the ring into its accumulators with wgmma.
#pragma once

#include "gemm/sm90/piece_scales.cuh"
#include "gemm/sm90/stage.cuh"

namespace kiln {

// The warpgroup owns Config::group_rows rows of a tile.
template <class Config>
class StageMultiplier {
 public:
  static constexpr int slabs = Config::group_rows / 64;
  using Accumulators = float[slabs][Config::tile_n / 2];
  using Place = ClusterPlace<Config>;

  StageMultiplier(Stage<Config>* stages, GemmPipeline<Config>& ring, int first_row)
      : stages_(stages),
        ring_(ring),
        first_row_(first_row),
        a_(moved_descriptor(stages->a.tile.descriptor(), first_row / 64 * stages->a.step_to(64, 0))),
        b_(stages->b.tile.descriptor()) {}

  // Issues the products of `steps` stages, at least one, of which the last has `last_depth` that count.
  // finish() waits for them. `chore` is called once in each step, while the tensor cores are busy.
  template <class Chore>
  void multiply(Accumulators& sum, int steps, int last_depth, Chore chore) {
    // Or else ptxas finds a way round the loop, and serialises wgmma.
    __builtin_assume(steps > 0);
    if constexpr (Config::promotes) clear(sum);
    unreleased_ = none;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!looks_ahead || step == 0) cursor_.wait_until_full(ring_);
      if constexpr (Config::group_form == GroupForm::packed_k) {
        if (step == steps - 1 && last_depth < Config::tile_k) clear_from(last_depth);
      }
      if constexpr (Config::promotes) {
        promote_stage(sum, step + 1 < steps, [&] { chore(step); });
      } else {
        multiply_stage(sum, step > 0);
        // The previous product has finished reading its stage once only this one is pending.
        wgmma_wait<1>();
        if (releases_early ? unreleased_ != none : step > 0) release(unreleased_);
        unreleased_ = cursor_.stage;
        chore(step);
        if (releases_early && step + 1 < steps && !cursor_.next().is_full(ring_)) {
          wgmma_wait<0>();
          release(unreleased_);
          unreleased_ = none;
        }
      }
      cursor_.advance();
    }
  }

  void finish(Accumulators& sum) {
    if constexpr (!Config::promotes) {
      wgmma_wait<0>();
      fence_operand(sum);
      release(unreleased_);
    }
  }

  // Gives back stages whose rows are of no group.
  void discard(Accumulators& sum, int steps) {
    clear(sum);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      cursor_.wait_until_full(ring_);
      release(cursor_.stage);
      cursor_.advance();
    }
  }

  // Passes over stages that another warpgroup takes.
  void skip(int steps) { cursor_.skip(steps); }

 private:
  using A = typename Config::A;
  using B = typename Config::B;
  using Scales = PieceScales<Config>;
  using Instruction = Wgmma<typename A::Element, Config::wgmma_n, typename B::Element>;
  static constexpr int instruction_depth = wgmma_k<typename A::Element>;

  // A stage of FP8 is promoted in pieces. A wide tile awaits the next stage under its first product, which
  // gained 2 to 4% on an H100.
  static constexpr int parts = Config::tile_n / Config::wgmma_n;
  static constexpr int pieces = Config::tile_k / promotion_depth * slabs * parts;
  static constexpr bool looks_ahead = Config::promotes && Config::tile_n > 128 && Config::stages > 3;

  // A warpgroup that would wait for the next stage anyway gives back this one first. On an H100 that gained
  // up to 2% where one warpgroup streams weights past 128 rows, and lost as much with two, or with 16 rows.
  static constexpr bool releases_early = Config::groups == 1 && Config::tile_n > 64;
  static constexpr int none = -1;

  static void clear(Accumulators& sum) {
#pragma unroll
    for (int i = 0; i < slabs * Config::tile_n / 2; ++i) sum[i % slabs][i / slabs] = 0;
  }

  void issue(typename Instruction::Sum& sum, int slab, int column, int depth, bool accumulate) const {
    const u32 stage = cursor_.stage * (sizeof(Stage<Config>) / 16);
    Instruction::template multiply<A::transposed, B::transposed>(
        sum, moved_descriptor(a_, stage + stages_->a.step_to(64 * slab, depth)),
        moved_descriptor(b_, stage + stages_->b.step_to(column, depth)), accumulate);
  }

  void multiply_stage(Accumulators& sum, bool accumulate) const {
    fence_operand(sum);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < Config::tile_k; depth += instruction_depth) {
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) issue(sum[slab], slab, 0, depth, accumulate || depth > 0);
    }
    wgmma_commit();
  }

  // While one fresh accumulator is added up, the tensor cores work for the other warpgroup, or on a second.
  template <class Chore>
  void promote_stage(Accumulators& sum, bool has_next, Chore chore) const {
    constexpr int lead = Config::fresh_sums - 1;
    typename Instruction::Sum fresh[Config::fresh_sums];
    Scales scales[pieces];

    if (lead > 0) start_piece(0, fresh[0]);
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const bool is_last = piece == pieces - 1;
      if (piece + lead < pieces) start_piece(piece + lead, fresh[(piece + lead) % Config::fresh_sums]);
      if (piece == 0) {
        if (looks_ahead && has_next) cursor_.next().wait_until_full(ring_);
        read_scales(scales);
        chore();
      }
      is_last ? wgmma_wait<0>() : wgmma_wait<lead>();

      auto& done = fresh[piece % Config::fresh_sums];
      fence_operand(done);
      if (is_last && !Scales::reads_late) release(cursor_.stage);
      const auto [block, slab, column] = piece_at(piece);
#pragma unroll
      for (int i = 0; i < Config::wgmma_n / 2; ++i)
        sum[slab][column / 2 + i] = fmaf(done[i], scales[piece][i], sum[slab][column / 2 + i]);
      // Left free, the compiler would put this off and keep more fresh accumulators.
      fence_operand(sum[slab]);
    }
    if (Scales::reads_late) release(cursor_.stage);
  }

  struct Piece {
    int block, slab, column;
  };
  static constexpr Piece piece_at(int index) {
    return {index / (slabs * parts), index / parts % slabs, index % parts * Config::wgmma_n};
  }

  void start_piece(int index, typename Instruction::Sum& fresh) const {
    const auto [block, slab, column] = piece_at(index);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < promotion_depth; depth += instruction_depth)
      issue(fresh, slab, column, block * promotion_depth + depth, depth > 0);
    wgmma_commit();
  }

  // All at once, or the compiler would wait for a piece's scales between two of its products.
  void read_scales(Scales* scales) const {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const auto [block, slab, column] = piece_at(i);
      scales[i] = Scales(ring_.scales_at(cursor_.stage, block), first_row_ + 64 * slab, column);
    }
#pragma unroll
    for (int i = 0; i < pieces; ++i) scales[i].pin_values();
  }

  // The depths past a group's end are the next group's, or hold anything. Each is one row of every box.
  void clear_from(int depth) const {
    constexpr int box_bytes = 128 * Config::tile_k;
    const u32 stage = shared_address(stages_ + cursor_.stage);
#pragma unroll 1
    for (int byte = 128 * depth + threadIdx.x % warpgroup_threads * 16; byte < box_bytes;
         byte += 16 * warpgroup_threads) {
#pragma unroll
      for (int box = 0; box < sizeof(Stage<Config>); box += box_bytes)
        store_shared(stage + box + byte, {0, 0, 0, 0});
    }
    fence_proxy_async();
    barrier_sync(clearing_barrier + threadIdx.x / warpgroup_threads, warpgroup_threads);
  }

  // Tells every loader that writes to this block's stages.
  void release(int slot) const {
    constexpr int reader_threads = GemmPipeline<Config>::reader_threads;
    if constexpr (reader_threads == 32) __syncwarp();
    const int thread = threadIdx.x % reader_threads;
    if constexpr (Place::tiles == 1) {
      ring_.empty[slot].arrive_if(thread == 0);
    } else {
      if (thread < Place::tiles) ring_.empty[slot].arrive_remote(Place::part() * Place::tiles + thread);
    }
  }

  static constexpr int clearing_barrier = 14;  // and the next

  Stage<Config>* stages_;
  GemmPipeline<Config>& ring_;
  PipelineState<Config::stages> cursor_;
  int first_row_;
  u64 a_, b_;       // descriptors in the first stage
  int unreleased_;  // the slot that the last product reads
};

}  // namespace kiln
