// The main loop of the Hopper products: a warpgroup empties the ring into its accumulators with wgmma.
#pragma once

#include "gemm/hopper_stage.cuh"

namespace kiln {

// The warpgroup owns Config::group_rows rows of a tile.
template <class Config>
class StageMultiplier {
 public:
  static constexpr int slabs = Config::group_rows / 64;
  using Accumulators = float[slabs][Config::tile_n / 2];
  using Place = ClusterPlace<Config>;

  StageMultiplier(Stage<Config>* stages, ProductRing<Config>& ring, int first_row)
      : stages_(stages),
        ring_(ring),
        first_row_(first_row),
        a_(moved_descriptor(stages->a.tile.descriptor(), first_row / 64 * stages->a.step_to(64, 0))),
        b_(stages->b.tile.descriptor()) {}

  // Issues the products of `steps` stages, at least one, of which the last has `last_depth` that count.
  // finish() waits for them.
  void multiply(Accumulators& sum, int steps, int last_depth = Config::tile_k) {
    if constexpr (Config::promotes) clear(sum);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!looks_ahead || step == 0) cursor_.wait_until_full(ring_);
      if constexpr (Config::group_form == GroupForm::packed_depth) {
        if (step == steps - 1 && last_depth < Config::tile_k) clear_from(last_depth);
      }
      if constexpr (Config::promotes) {
        promote_stage(sum, step + 1 < steps);
      } else {
        multiply_stage(sum, step > 0);
        // The previous product has finished reading its stage once only this one is pending.
        wgmma_wait<1>();
        if (step > 0) release(unreleased_);
        unreleased_ = cursor_.slot;
      }
      cursor_.advance();
    }
  }

  void finish(Accumulators& sum) {
    if constexpr (!Config::promotes) {
      wgmma_wait<0>();
      pin(sum);
      release(unreleased_);
    }
  }

  // Gives back stages whose rows are of no group.
  void discard(Accumulators& sum, int steps) {
    clear(sum);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      cursor_.wait_until_full(ring_);
      release(cursor_.slot);
      cursor_.advance();
    }
  }

  // Passes over stages that another warpgroup takes.
  void skip(int steps) { cursor_.skip(steps); }

 private:
  using A = typename Config::A;
  using B = typename Config::B;
  using Instruction = Wgmma<typename A::Element, Config::wgmma_n, typename B::Element>;
  static constexpr int instruction_depth = wgmma_depth<typename A::Element>;

  // A stage of FP8 is promoted in pieces. If it is one large piece, the next stage is awaited under its
  // product.
  static constexpr int parts = Config::tile_n / Config::wgmma_n;
  static constexpr int pieces = Config::tile_k / promotion_depth * slabs * parts;
  static constexpr bool looks_ahead =
      Config::promotes && pieces == 1 && Config::wgmma_n > 128 && Config::stages > 3;

  static void clear(Accumulators& sum) {
#pragma unroll
    for (int i = 0; i < slabs * Config::tile_n / 2; ++i) sum[i % slabs][i / slabs] = 0;
  }

  void issue(typename Instruction::Sum& sum, int slab, int column, int depth, bool accumulate) const {
    const u32 stage = cursor_.slot * (sizeof(Stage<Config>) / 16);
    Instruction::template multiply<A::transposed, B::transposed>(
        sum, moved_descriptor(a_, stage + stages_->a.step_to(64 * slab, depth)),
        moved_descriptor(b_, stage + stages_->b.step_to(column, depth)), accumulate);
  }

  void multiply_stage(Accumulators& sum, bool accumulate) const {
    pin(sum);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < Config::tile_k; depth += instruction_depth) {
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) issue(sum[slab], slab, 0, depth, accumulate || depth > 0);
    }
    wgmma_commit();
  }

  // There are registers for one fresh accumulator, so the tensor cores work for the other warpgroup while
  // this one adds it up.
  void promote_stage(Accumulators& sum, bool has_next) const {
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const int block = piece / (slabs * parts), slab = piece / parts % slabs,
                column = piece % parts * Config::wgmma_n;
      typename Instruction::Sum fresh;

      wgmma_fence();
#pragma unroll
      for (int depth = 0; depth < promotion_depth; depth += instruction_depth)
        issue(fresh, slab, column, block * promotion_depth + depth, depth > 0);
      wgmma_commit();

      const PieceScales scales(ring_.scales_at(cursor_.slot, block), first_row_ + 64 * slab, column);
      if (looks_ahead && has_next) {
        auto next = cursor_;
        next.advance();
        next.wait_until_full(ring_);
      }
      wgmma_wait<0>();
      pin(fresh);
      if (piece == pieces - 1 && !PieceScales::reads_late) release(cursor_.slot);
#pragma unroll
      for (int i = 0; i < Config::wgmma_n / 2; ++i)
        sum[slab][column / 2 + i] = fmaf(fresh[i], scales[i], sum[slab][column / 2 + i]);
      // Left free, the compiler would put this off and keep two fresh accumulators.
      pin(sum[slab]);
    }
    if (PieceScales::reads_late) release(cursor_.slot);
  }

  // The scale of each fresh accumulator. Where they are few, they are read while the tensor cores work.
  class PieceScales {
   public:
    static constexpr bool reads_late = B::scale_run == 1;

    PieceScales(const float* scales, int first_row, int first_column) : columns_(scales + first_column) {
      const int row = first_row + threadIdx.x % warpgroup_threads / 32 * 16;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float of_row = 1;
        if constexpr (A::scale_run > 0) {
          const unsigned own = A::scale_run % 16 == 0 ? row : row + fragment_row(lane_index(), 2 * half);
          of_row = scales[scale_count<B> + own / A::scale_run];
        }
#pragma unroll
        for (int i = 0; i < runs; ++i)
          values_[half][i] = B::scale_run > 1 ? of_row * scales[first_column / run + i] : of_row;
      }
    }

    float operator[](int index) const {
      const float scale = values_[index / 2 % 2][fragment_column(0, index) / run];
      if constexpr (!reads_late) return scale;
      const float2 pair =
          *reinterpret_cast<const float2*>(columns_ + fragment_column(lane_index(), index & ~1));
      return scale * (index % 2 == 0 ? pair.x : pair.y);
    }

   private:
    static constexpr int run = B::scale_run > 1 ? B::scale_run : Config::wgmma_n;
    static constexpr int runs = Config::wgmma_n / run;

    const float* columns_;
    float values_[2][runs];
  };

  // The depths past a group's end are the next group's, or hold anything. Each is one row of every box.
  void clear_from(int depth) const {
    constexpr int box_bytes = 128 * Config::tile_k;
    const u32 stage = shared_address(stages_ + cursor_.slot);
#pragma unroll 1
    for (int byte = 128 * depth + threadIdx.x % warpgroup_threads * 16; byte < box_bytes;
         byte += 16 * warpgroup_threads) {
#pragma unroll
      for (int box = 0; box < sizeof(Stage<Config>); box += box_bytes)
        store_shared(stage + box + byte, {0, 0, 0, 0});
    }
    fence_async_shared();
    barrier_sync(clearing_barrier + threadIdx.x / warpgroup_threads, warpgroup_threads);
  }

  // Tells every loader that writes to this block's stages.
  void release(int slot) const {
    constexpr int reader_threads = ProductRing<Config>::reader_threads;
    if constexpr (reader_threads == 32) __syncwarp();
    const int thread = threadIdx.x % reader_threads;
    if constexpr (Place::tiles == 1) {
      ring_.empty[slot].arrive_if(thread == 0);
    } else {
      if (thread < Place::tiles) ring_.empty[slot].arrive_in_block(Place::part() * Place::tiles + thread);
    }
  }

  static constexpr int clearing_barrier = 14;  // and the next

  Stage<Config>* stages_;
  ProductRing<Config>& ring_;
  RingCursor<Config::stages> cursor_;
  int first_row_;
  u64 a_, b_;  // descriptors in the first stage
  int unreleased_ = 0;
};

}  // namespace kiln
